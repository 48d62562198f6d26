package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These kernels serve activations that are split into whole numbers and strays.
const splitSource = "strayBits []byte, values, factors []float32, limit float32, blocks int)"

// eachEightWholes emits body for every eight values of a block, as whole numbers in which the strays are 0, and then
// next. It is written for AVX2 alone, whose comparison gives a byte of strayBits.
func (m *machine) eachEightWholes(f format, body func(k int, wholes vector), next func()) {
	const notEqual = U8(4)
	strayBits, values, factors := pointer("strayBits"), pointer("values"), pointer("factors")
	most := m.scalar("limit")
	least := m.do(VSUBPS, most, m.zero())
	m.while(integer("blocks"), 1, func() {
		factor := m.broadcast(factors)
		for k := 0; k < f.block; k += 8 {
			scaled := m.do(VMULPS, values.Offset(4*k), factor)
			wholes := m.do(VCVTTPS2DQ, m.do(VMAXPS, least, m.do(VMINPS, most, scaled)))
			stray, bits := m.do(VCMPPS, notEqual, m.do(VCVTDQ2PS, wholes), scaled), GP32()
			VMOVMSKPS(stray, bits)
			MOVB(bits.As8(), strayBits.Offset(k/8))
			body(k, m.do(VANDNPS, wholes, stray))
		}
		next()
		advance(strayBits, f.block/8)
		advance(values, 4*f.block)
		advance(factors, 4)
	})
}

func (m *machine) splitters(f format) {
	m.kernel("splitDigits"+f.name, "(dst []byte, digitStride int, "+splitSource, func() {
		dst := newRowCursor(pointer("dst"), integer("digitStride"), maxDigits)
		evenFirst := m.load(m.table(func(i int) uint32 { return uint32(i%4*2 + i/4) }))
		byDigit := m.byteTable(func(i int) byte { return byte(i%4*4 + i/4) })
		joined, halves := m.load(m.table(func(i int) uint32 { return uint32(i/2 + i%2*4) })), m.load(m.bits(0x8080))
		m.eachEightWholes(f, func(k int, wholes vector) {
			balanced := m.do(VXORPS, halves, m.do(VPADDD, halves, m.do(VPERMD, wholes, evenFirst)))
			digits, third := m.do(VPERMD, m.do(VPSHUFB, byDigit, balanced), joined), XMM()
			VEXTRACTI128(U8(1), digits, third)
			VMOVQ(digits.AsX(), dst.row(0).Offset(k))
			VMOVHPS(digits.AsX(), dst.row(1).Offset(k))
			VMOVQ(third, dst.row(2).Offset(k))
		}, func() { dst.advance(f.block + 8) })
	})
	m.kernel("splitInt16"+f.name, "(dst []byte, "+splitSource, func() {
		dst := pointer("dst")
		m.eachEightWholes(f, func(k int, wholes vector) {
			pairs := XMM()
			VEXTRACTI128(U8(1), m.do(VPSLLD, U8(16), wholes), pairs)
			VPBLENDW(U8(0b01010101), wholes.AsX(), pairs, pairs)
			VMOVUPS(pairs, dst.Offset(2*k))
		}, func() { advance(dst, 2*f.block+4) })
	})
}

func (m *machine) decodeInt16() {
	m.kernel("decodeInt16", "(tile []byte, "+fp4Source, func() {
		tile, decode, lowBytes := pointer("tile"), m.byteDecoder(0), m.load(m.bits(0x10001))
		m.eachPiece(func(word func(int) vector) {
			for i := range 4 {
				words := word(i)
				for odd := range 2 {
					bytes := decode(words, odd)
					VMOVUPS(m.do(VPMADDUBSW, bytes, lowBytes), tile.Offset(2*(4*i+odd)*m.bytes()))
					VMOVUPS(m.do(VPSRAW, U8(8), bytes), tile.Offset(2*(4*i+odd+2)*m.bytes()))
				}
			}
			advance(tile, 32*m.bytes())
		})
	})
}

// awqDecodeInt16 rounds the weights of scales that are brought between 128 and 256, which makes them whole numbers.
func (m *machine) awqDecodeInt16() {
	const signature = "(tile []byte, panelBytes int, powers []float32, " + awqSource + ", scales []float32, depth int)"
	m.kernel("awqDecodeInt16", signature, func() {
		spill, scales, powers := m.local(24*m.bytes()), pointer("scales"), pointer("powers")
		mantissas := spill.Offset(16 * m.bytes())
		for column := range 8 {
			scale := m.load(scales.Offset(column * m.bytes()))
			power := m.do(VPMAXSD, m.float(0x1p-126), m.do(VANDPS, m.bits(0x7F800000), scale))
			VMOVUPS(power, powers.Offset(column*m.bytes()))
			VMOVUPS(m.do(VMULPS, m.float(128), m.do(VDIVPS, power, scale)), mantissas.Offset(column*m.bytes()))
		}
		d := m.newAWQDecoder(pointer("zeros"), mantissas, spill, m.float(1<<16))
		panels := newRowCursor(pointer("tile"), integer("panelBytes"), 4)
		codes, stride, ahead := pointer("codes"), integer("codeStride"), integer("ahead")
		m.while(integer("depth"), 8, func() {
			m.times(4, func() {
				second := clone(codes.Idx(stride, 4))
				PREFETCHT1(codes.Idx(ahead, 1))
				PREFETCHT1(second.Idx(ahead, 1))
				for _, run := range nibbleRuns {
					var firsts [8]vector
					part := *d
					part.runs = []nibbleRun{run}
					part.weights(codes, func(column int, w vector) { firsts[column] = m.do(VCVTPS2DQ, w) })
					part.weights(second, func(column int, w vector) {
						pair := m.do(VPSLLD, U8(16), m.do(VCVTPS2DQ, w))
						if m.wide {
							const lowHalvesOfFirst = U8(0xF8)
							VPTERNLOGD(lowHalvesOfFirst, m.bits(0xFFFF), firsts[column], pair)
						} else {
							VPBLENDW(U8(0b01010101), firsts[column], pair, pair)
						}
						VMOVUPS(pair, m.tileColumn(panels, column))
					})
				}
				ADDQ(stride, codes.Base)
				panels.advance(2 * m.bytes())
			})
			LEAQ(codes.Idx(stride, 4), codes.Base)
		})
	})
}

func (m *machine) int16Tiled(f format) {
	const signature = productRows + "tile []byte, scales []float32, scaleStride, blocks int, ahead uintptr)"
	m.kernel("int16Tiled"+f.name, signature, func() {
		m.eachHeight(pick(m, []int{6, 4, 3, 2, 1}, []int{12, 8, 4, 3, 2, 1}), func(height int, sums Mem, x rowCursor) {
			tile, scales, ahead := pointer("tile"), pointer("scales"), Mem{Base: integer("ahead")}
			m.while(integer("blocks"), 1, func() {
				dots := make([][2]vector, height)
				for step := range f.block / 2 {
					w := [2]vector{m.load(tile.Offset(2 * step * m.bytes())), m.load(tile.Offset((2*step + 1) * m.bytes()))}
					if offset := 2 * step * m.lanes; offset%64 == 0 {
						PREFETCHT1(ahead.Offset(offset))
					}
					for row := range dots {
						two := m.broadcast(x.row(row).Offset(4 * step))
						for side, dot := range dots[row] {
							switch {
							case dot == nil:
								dots[row][side] = m.do(VPMADDWD, two, w[side])
							case m.wide:
								VPDPWSSD(two, w[side], dot)
							default:
								VPADDD(m.do(VPMADDWD, two, w[side]), dot, dot)
							}
						}
					}
				}
				scale := [2]vector{m.load(scales), m.load(scales.Offset(m.bytes()))}
				eachSumRow(sums, height, func(row int, at Mem) {
					unit := m.broadcast(x.row(row).Offset(2 * f.block))
					for side, dot := range dots[row] {
						first, second := m.do(VCVTDQ2PS, dot), scale[side]
						if f.block == 32 { // an E8M0 scale times the unit can underflow, and must do so as in digitDirect
							first, second = second, first
						}
						m.addProduct(at.Offset(side*m.bytes()), m.do(VMULPS, unit, first), second)
					}
				})
				advance(ahead, f.block*m.lanes)
				advance(tile, f.block*m.bytes())
				LEAQ(scales.Idx(integer("scaleStride"), 4), scales.Base)
				x.advance(2*f.block + 4)
			})
		})
	})
}

// eachStray emits body for every stray, with its value, its selector, and where its weights and scales lie.
func (m *machine) eachStray(weights Mem, body func(value, selector vector, weights, scales Mem, row func() reg.Register)) {
	strays, scales := pointer("strays"), pointer("scales")
	field := func(offset int) reg.Register {
		index := GP64()
		MOVWQZX(strays.Offset(offset), index)
		return index
	}
	m.while(integer("count"), 1, func() {
		body(m.broadcast(strays), m.broadcast(strays.Offset(4)), weights.Idx(field(8), 4), scales.Idx(field(10), 4),
			func() reg.Register { return field(12) })
		advance(strays, 16)
	})
}

func (m *machine) strayKernels() {
	m.kernel("addCodeStrays", "(sums []float32, words []uint32, scales []float32, strays []byte, count int)", func() {
		// AVX2's table has room for the magnitudes only. The code, moved to the top, undoes their mark and gives the sign.
		table := m.load(m.table(func(code int) uint32 {
			return math.Float32bits(2*e2m1(code)) ^ pick(m, uint32(code)<<28, 0)
		}))
		sums := pointer("sums")
		sum := m.load(sums)
		m.eachStray(pointer("words"), func(value, shift vector, words, scales Mem, _ func() reg.Register) {
			codes := m.do(VPSRLVD, shift, m.load(words))
			w := m.do(VPERMPS, table, codes)
			if !m.wide {
				VXORPS(m.do(VPSLLD, U8(28), codes), w, w)
			}
			VFMADD231PS(value, m.do(VMULPS, scales, w), sum)
		})
		VMOVUPS(sum, sums)
	})
	const signature = "(sums []float32, sumStride int, tile []byte, scales []float32, strays []byte, count int)"
	m.kernel("addInt16Strays", signature, func() {
		sums, sumStride := pointer("sums"), integer("sumStride")
		m.eachStray(pointer("tile"), func(value, selector vector, pairs, scales Mem, row func() reg.Register) {
			at := row()
			IMULQ(sumStride, at)
			for offset := 0; offset < 2*m.bytes(); offset += m.bytes() {
				w := m.do(VCVTDQ2PS, m.do(VPMADDWD, pairs.Offset(offset), selector))
				m.addProduct(sums.Idx(at, 4).Offset(offset), m.do(VMULPS, scales.Offset(offset), w), value)
			}
		})
	})
}
