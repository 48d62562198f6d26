package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A rowCursor addresses rows that lie a stride apart, with few registers.
type rowCursor struct {
	bases   []Mem
	stride  reg.Register
	perBase int
}

func newRowCursor(first Mem, stride reg.Register, rows int) rowCursor {
	c := rowCursor{bases: []Mem{clone(first)}, stride: stride, perBase: 3}
	if rows <= 4 { // Intel splits an arithmetic instruction with an indexed operand in two
		c.perBase = 1
	}
	for row := c.perBase; row < rows; row += c.perBase {
		next := clone(c.row(row - 1))
		ADDQ(stride, next.Base)
		c.bases = append(c.bases, next)
	}
	return c
}

func (c rowCursor) row(i int) Mem {
	if base := c.bases[i/c.perBase]; i%c.perBase == 0 {
		return base
	} else {
		return base.Idx(c.stride, uint8(i%c.perBase))
	}
}

func (c rowCursor) advance(bytes int) {
	for _, base := range c.bases {
		advance(base, bytes)
	}
}

// gather transposes the words of eight rows: rows i and i + 4 share a register, whose halves are transposed apart.
func (m *machine) gather() {
	m.kernel("gather", "(dst []byte, dstStride int, src []byte, rowStride, pieceStride, pieces int)", func() {
		dst := newRowCursor(pointer("dst"), integer("dstStride"), 1)
		src := newRowCursor(pointer("src"), integer("rowStride"), 8)
		pieceStride := integer("pieceStride")
		m.while(integer("pieces"), 1, func() {
			var rows [4]vector
			for i := range rows {
				rows[i] = YMM()
				VMOVUPS(src.row(i), rows[i].AsX())
				VINSERTF128(U8(1), src.row(i+4), rows[i], rows[i])
			}
			for _, unpack := range []func(...Op){VPUNPCKLDQ, VPUNPCKHDQ} {
				first, second := m.do(unpack, rows[1], rows[0]), m.do(unpack, rows[3], rows[2])
				words := dst.row(0)
				VMOVUPS(m.do(VPUNPCKLQDQ, second, first), words)
				VMOVUPS(m.do(VPUNPCKHQDQ, second, first), words.Idx(dst.stride, 1))
				LEAQ(words.Idx(dst.stride, 2), words.Base)
			}
			for _, base := range src.bases {
				ADDQ(pieceStride, base.Base)
			}
		})
	})
}

// scaleDecoders writes the kernels that turn a panel's scale bytes into floats, eight blocks at a time.
func (m *machine) scaleDecoders() {
	// locate says in which vector of words, and in which of their bytes, the scales of a block and a first row lie.
	type locator func(block, row int) (offset, index int)
	decoder := func(name string, step int, locate locator, decode func(vector) vector) {
		m.kernel(name, "(dst []float32, src []byte, blocks int, skip uint32, ahead uintptr)", func() {
			dst, src, ahead := pointer("dst"), pointer("src"), Mem{Base: integer("ahead")}
			skip := m.do(VPSLLD, U8(3), m.scalar("skip"))
			toTop := map[int]vector{}
			for index := range 4 {
				toTop[index] = m.do(VPSUBD, skip, m.load(m.bits(uint32(24-8*index))))
			}
			m.while(integer("blocks"), 8, func() {
				for i := range 16 {
					offset, index := locate(i/2, i%2*m.lanes)
					VMOVUPS(decode(m.do(VPSLLVD, toTop[index], m.load(src.Offset(offset)))), dst.Offset(i*m.bytes()))
				}
				prefetch(ahead, 16*m.lanes)
				advance(src, step)
				advance(dst, 16*m.bytes())
			})
		})
	}
	gathered := func(block, row int) (int, int) { return block/4*2*m.bytes() + 4*row, block % 4 }
	shuffled := func(block, row int) (int, int) { return block%4*64 + row%16*4, block/4*2 + row/16 }
	decoder("scalesE8M0", 4*m.bytes(), gathered, m.e8m0)
	decoder("scalesE4M3", 4*m.bytes(), gathered, m.e4m3)
	decoder("scalesShuffled", 256, shuffled, m.e8m0)
}

// e8m0 and e4m3 decode the scale in the top byte of each lane.
func (m *machine) e8m0(top vector) vector {
	return m.do(VPMAXSD, m.float(0x1p-127), m.do(VANDPS, m.bits(0x7F800000), m.do(VPSRLD, U8(1), top)))
}

func (m *machine) e4m3(top vector) vector {
	magnitude := m.do(VANDPS, m.bits(0x7F000000), top)
	// Read as a normal number n, a subnormal is 2n - 2^-6. That is more than n for all the others.
	normal := m.do(VPADDD, m.bits(120<<23), m.do(VPSRLD, U8(4), magnitude))
	v := m.do(VMINPS, normal, m.do(VSUBPS, m.float(0x1p-6), m.do(VADDPS, normal, normal)))
	nan := m.do(VPSRAD, U8(31), m.do(VPADDD, m.bits(0x01000000), magnitude))
	return m.do(VORPS, nan, m.do(VORPS, v, m.do(VANDPS, m.bits(1<<31), top)))
}

// floatDecoder loads its tables, and returns what emits the eight values of a vector of words, in any order.
func (m *machine) floatDecoder() func(words Mem, use func(k int, v vector)) {
	if m.wide {
		table := m.load(m.e2m1Table())
		return func(words Mem, use func(int, vector)) {
			codes := m.load(words)
			use(0, m.do(VPERMPS, table, codes))
			for k := 1; k < 8; k++ {
				use(k, m.do(VPERMPS, table, m.do(VPSRLD, U8(4*k), codes)))
			}
		}
	}
	// Look up both bytes of each bfloat16 and interleave them. The first shuffle keeps that from mixing the lanes.
	part := func(shift int) vector {
		return m.load(m.byteTable(func(code int) byte { return byte(math.Float32bits(e2m1(code)) >> shift) }))
	}
	low, high := part(16), part(24)
	order := m.byteTable(func(i int) byte { return byte(i%8/2*4 + i/8*2 + i%2) })
	return func(words Mem, use func(int, vector)) {
		bytes := m.do(VPSHUFB, order, m.load(words))
		for odd := range 2 {
			codes := m.nibbleBytes(bytes, odd, m.bits(0x0F0F0F0F))
			lows, highs := m.do(VPSHUFB, codes, low), m.do(VPSHUFB, codes, high)
			for i, unpack := range []func(...Op){VPUNPCKLBW, VPUNPCKHBW} {
				pair := m.do(unpack, highs, lows)
				use(4*i+odd, m.do(VPSLLD, U8(16), pair))
				use(4*i+odd+2, m.do(VANDPS, m.bits(0xFFFF0000), pair))
			}
		}
	}
}

// nibbleBytes keeps the low (0) or high (1) nibble of every byte.
func (m *machine) nibbleBytes(bytes vector, which int, mask Op) vector {
	if which == 1 {
		bytes = m.do(VPSRLD, U8(4), bytes)
	}
	return m.do(VANDPS, mask, bytes)
}

func (m *machine) decodeTile(f format) {
	const signature = "(tile []float32, codes []byte, scales []float32, blocks int, ahead uintptr)"
	m.kernel("decodeTile"+f.name, signature, func() {
		tile, codes, scales, ahead := pointer("tile"), pointer("codes"), pointer("scales"), Mem{Base: integer("ahead")}
		decode := m.floatDecoder()
		m.while(integer("blocks"), 1, func() {
			scale := [2]vector{m.load(scales), m.load(scales.Offset(m.bytes()))}
			words := GP64()
			MOVQ(U32(f.block/8), words)
			m.while(words, 1, func() {
				for side := range 2 {
					decode(codes.Offset(side*m.bytes()), func(k int, v vector) {
						VMOVUPS(m.do(VMULPS, scale[side], v), tile.Offset((2*k+side)*m.bytes()))
					})
				}
				prefetch(ahead, 2*m.bytes())
				advance(codes, 2*m.bytes())
				advance(tile, 16*m.bytes())
			})
			advance(scales, 2*m.bytes())
		})
	})
}
