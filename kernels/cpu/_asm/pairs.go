package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These kernels work on sheets: a piece of 16 rows as bfloat16, in 16 vectors. They are for AVX-512 alone.
const sheetBytes = 1024

func (m *machine) pairs() {
	m.kernel("prefetch", "(ahead uintptr, bytes int)", func() {
		ahead := Mem{Base: integer("ahead")}
		m.while(integer("bytes"), 64, func() { prefetch(ahead, 64) })
	})
	m.orderPairs()
	m.decodePairs("decodePairsMX", 32, 8, func(block int) int { return block })
	m.decodePairs("decodePairsNV", 16, 16, func(block int) int { return block })
	m.decodePairs("decodePairsShuffled", 32, 256, func(block int) int { return block%4*64 + block/4*2 })
	m.awqDecodePairs()
	m.tileControl()
	m.pairProduct("tileProduct", m.onTiles)
	m.pairProduct("pairProduct", m.onVectors)
}

// wordTable returns a constant vector, given each of its 16-bit words.
func (m *machine) wordTable(word func(i int) int) Mem {
	return m.table(func(lane int) uint32 { return uint32(word(2*lane) | word(2*lane+1)<<16) })
}

func (m *machine) mask(bits uint64) reg.OpmaskVirtual {
	word, mask := GP64(), K()
	MOVQ(U64(bits), word)
	KMOVQ(word, mask)
	return mask
}

func (m *machine) orderPairs() {
	m.kernel("orderPairs", "(dst, src []byte, pieces int)", func() {
		dst, src, order := pointer("dst"), pointer("src"), m.load(m.wordTable(func(i int) int { return i%8*4 + i/8 }))
		m.while(integer("pieces"), 1, func() {
			VMOVUPS(m.do(VPERMW, src, order), dst)
			advance(src, m.bytes())
			advance(dst, m.bytes())
		})
	})
}

// decodePairs looks up a piece's values in the table of its scale. Each quarter of a vector holds all the piece's
// codes, and shifts one nibble of every 16 bits to the bottom. It takes eight pieces of a row at a time, whose scales
// lie at scaleOffset, and scaleStep before those of the next eight.
func (m *machine) decodePairs(name string, block, scaleStep int, scaleOffset func(block int) int) {
	m.kernel(name, "(sheets []byte, tables []uint16, scales []byte, scaleStride int, "+fp4Source, func() {
		tables, pieces, ahead := pointer("tables"), integer("pieces"), Mem{Base: integer("ahead")}
		sheets, scales, codes := pointer("sheets"), pointer("scales"), pointer("codes")
		shifts, secondBlock := m.load(m.wordTable(func(i int) int { return i / 8 * 4 })), m.mask(0xF0F0F0F0)
		table := func(from Mem) vector {
			offset := GP64()
			MOVBQZX(from, offset)
			SHLQ(U8(5), offset)
			return m.do(VBROADCASTI64X4, tables.Idx(offset, 1))
		}
		eachRow := func(pieceStride int, mayEnd bool) {
			dst, scale, src, rows := clone(sheets), clone(scales), clone(codes), GP64()
			MOVQ(U32(16), rows)
			m.while(rows, 1, func() {
				var from func(piece int)
				from = func(piece int) {
					nibbles := m.do(VPSRLVW, shifts, m.do(VBROADCASTI32X4, src.Offset(piece*pieceStride)))
					values := m.do(VPERMW, table(scale.Offset(scaleOffset(piece*32/block))), nibbles)
					if block == 16 {
						VPERMW(table(scale.Offset(scaleOffset(2*piece+1))), nibbles, secondBlock, values)
					}
					VMOVUPS(values, dst.Offset(piece*sheetBytes))
					if piece < 7 && mayEnd {
						CMPQ(pieces, U8(piece+1))
						m.unless(JE, func() { from(piece + 1) })
					} else if piece < 7 {
						from(piece + 1)
					}
				}
				prefetch(ahead, 64)
				from(0)
				advance(dst, m.bytes())
				ADDQ(argument("scaleStride"), scale.Base)
				ADDQ(argument("rowStride"), src.Base)
			})
		}
		layout := func(pieceStride int) func() {
			return func() {
				m.while(pieces, 8, func() {
					eachRow(pieceStride, false)
					advance(sheets, 8*sheetBytes)
					advance(scales, scaleStep)
					advance(codes, 8*pieceStride)
				})
				TESTQ(pieces, pieces)
				m.unless(JE, func() { eachRow(pieceStride, true) })
			}
		}
		CMPQ(argument("pieceStride"), U32(16))
		m.either(JNE, layout(16), layout(256))
	})
}

// tileControl writes what makes all eight tile registers as large as a sheet, and what restores their shapes:
// other libraries set those once for each thread. Restoring none frees the registers.
func (m *machine) tileControl() {
	m.kernel("takeTiles", "(saved []byte)", func() {
		sttilecfg(pointer("saved"))
		const palette, rowBytes, rows = 1, 64 * 0x10001, 16 * 0x01010101
		ldtilecfg(m.table(func(lane int) uint32 {
			return map[int]uint32{0: palette, 4: rowBytes, 5: rowBytes, 6: rowBytes, 7: rowBytes, 12: rows, 13: rows}[lane]
		}))
	})
	m.kernel("releaseTiles", "(saved []byte)", func() { ldtilecfg(pointer("saved")) })
}

// pairProduct emits a body for two sheets by one, and by two.
func (m *machine) pairProduct(name string, body func(bCount int)) {
	const signature = "(sums []float32, sumStride int, a []byte, aStride int, b []byte, bStride, bCount int, " +
		"pieces int, ahead uintptr)"
	m.kernel(name, signature, func() {
		CMPQ(argument("bCount"), U32(1))
		m.either(JNE, func() { body(1) }, func() { body(2) })
	})
}

func (m *machine) onTiles(bCount int) {
	const aCount, firstA, firstB = 2, 4, 6
	sheetStride, sumStride := reg.RCX, reg.RDX
	MOVQ(U32(m.bytes()), sheetStride)
	IMUL3Q(U8(4), integer("sumStride"), sumStride)
	below := GP64()
	IMUL3Q(U8(16), sumStride, below)
	sums := newRowCursor(pointer("sums"), below, aCount)
	moveSums := func(mnemonic string) {
		for i := range aCount * bCount {
			moveTile(mnemonic, i, sums.row(i/bCount).Offset(i%bCount*m.bytes()), sumStride)
		}
	}
	moveSums("TILELOADD")
	a, b := newRowCursor(pointer("a"), integer("aStride"), aCount), newRowCursor(pointer("b"), integer("bStride"), bCount)
	ahead := Mem{Base: integer("ahead")}
	m.while(integer("pieces"), 1, func() {
		for i := range aCount {
			moveTile("TILELOADD", firstA+i, a.row(i), sheetStride)
			for j := range bCount {
				if i == 0 {
					moveTile("TILELOADDT1", firstB+j, b.row(j), sheetStride)
				}
				tdpbf16ps(i*bCount+j, firstA+i, firstB+j)
			}
		}
		prefetch(ahead, 256)
		a.advance(sheetBytes)
		b.advance(sheetBytes)
	})
	moveSums("TILESTORED")
}

// onVectors keeps 16 vectors of sums in registers.
func (m *machine) onVectors(bCount int) {
	const firstB, pair = 16, 18
	height, sums, rows := 16/bCount, pointer("sums"), pointer("a")
	m.times(2, func() {
		for first := 0; first < 16; first += height {
			a, b := clone(rows.Offset(first*m.bytes())), newRowCursor(pointer("b"), integer("bStride"), bCount)
			for i := range 16 {
				VXORPS(zmm(i), zmm(i), zmm(i))
			}
			ahead := Mem{Base: integer("ahead")}
			m.while(integer("pieces"), 1, func() {
				steps := GP64()
				MOVQ(U32(16), steps)
				m.while(steps, 1, func() {
					for j := range bCount {
						VMOVUPS(b.row(j), zmm(firstB+j))
					}
					for row := range height {
						VBROADCASTSS(a.Offset(row*m.bytes()), zmm(pair))
						for j := range bCount {
							vdpbf16ps(row*bCount+j, pair, firstB+j)
						}
					}
					advance(a, 4)
					b.advance(m.bytes())
				})
				prefetch(ahead, 256)
				advance(a, sheetBytes-m.bytes())
			})
			stride := integer("sumStride")
			for row := range height {
				for j := range bCount {
					VMOVUPS(m.do(VADDPS, sums.Offset(j*m.bytes()), zmm(row*bCount+j)), sums.Offset(j*m.bytes()))
				}
				LEAQ(sums.Idx(stride, 4), sums.Base)
			}
		}
		ADDQ(argument("aStride"), rows.Base)
	})
}
