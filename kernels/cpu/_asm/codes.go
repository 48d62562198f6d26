package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// fp4Source are the parameters that say where a vector of rows of FP4 codes lies.
const fp4Source = "codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)"

// weightOffset makes integer weights unsigned, as the instructions for dot products want them.
const weightOffset = 16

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

func (c rowCursor) advanceBy(bytes Op) {
	for _, base := range c.bases {
		ADDQ(bytes, base.Base)
	}
}

// transposeEight returns the four words of a piece of eight rows. Rows i and i + 4 share a register, whose halves are
// transposed apart.
func (m *machine) transposeEight(src rowCursor) (words []vector) {
	var rows [4]vector
	for i := range rows {
		rows[i] = YMM()
		VBROADCASTF128(src.row(i), rows[i])
		VINSERTF128(U8(1), src.row(i+4), rows[i], rows[i])
	}
	for _, unpack := range []func(...Op){VPUNPCKLDQ, VPUNPCKHDQ} {
		first, second := m.do(unpack, rows[1], rows[0]), m.do(unpack, rows[3], rows[2])
		words = append(words, m.do(VPUNPCKLQDQ, second, first), m.do(VPUNPCKHQDQ, second, first))
	}
	return words
}

func (m *machine) gather() {
	m.kernel("gather", "(dst []byte, dstStride, dstStep int, src []byte, rowStride, pieceStride, pieces int)", func() {
		dst := newRowCursor(pointer("dst"), integer("dstStride"), 4)
		src := newRowCursor(pointer("src"), integer("rowStride"), 8)
		m.while(integer("pieces"), 1, func() {
			for i, words := range m.transposeEight(src) {
				VMOVUPS(words, dst.row(i))
			}
			dst.advanceBy(argument("dstStep"))
			src.advanceBy(argument("pieceStride"))
		})
	})
}

// eachPiece emits body for every piece of fp4Source. The body takes each of its four words once; lane i of a word
// belongs to row i. Prefetches go with the words: spread out, they read a tenth faster than in bursts of four.
func (m *machine) eachPiece(body func(word func(i int) vector)) {
	ahead := Mem{Base: integer("ahead")}
	use := func(words []vector) {
		body(func(i int) vector {
			if offset := i * m.bytes(); offset%64 == 0 {
				PREFETCHT1(ahead.Offset(offset))
			}
			return words[i]
		})
		advance(ahead, 4*m.bytes())
	}
	if !m.wide {
		src := newRowCursor(pointer("codes"), integer("rowStride"), 8)
		m.while(integer("pieces"), 1, func() {
			use(m.transposeEight(src))
			src.advanceBy(argument("pieceStride"))
		})
		return
	}
	var pairs [2]vector // two words of the eight rows in two vectors
	for i := range pairs {
		pairs[i] = m.load(m.table(func(lane int) uint32 { return uint32(lane%8*4 + lane/8 + 2*i) }))
	}
	src, refill := m.shuffledPieces()
	m.while(integer("pieces"), 1, func() {
		refill()
		var words []vector
		for _, pair := range pairs {
			var halves [2]vector
			for i := range halves {
				halves[i] = m.load(src.Offset(2 * i * m.bytes()))
				VPERMT2D(src.Offset((2*i+1)*m.bytes()), pair, halves[i])
			}
			words = append(words,
				m.do(VSHUFI64X2, U8(0x44), halves[1], halves[0]), m.do(VSHUFI64X2, U8(0xEE), halves[1], halves[0]))
		}
		advance(src, 4*m.bytes())
		use(words)
	})
}

// shuffledPieces returns a cursor over 16 rows in the shuffled layout, and what must be emitted before each piece.
// Plain rows are shuffled into a buffer, a whole cache line of each at a time: when their stride is a power of 2, the
// 16 lines overflow a set of the L1 cache. That reads up to three pieces too far.
func (m *machine) shuffledPieces() (src Mem, refill func()) {
	const pieceBytes, stagedBytes = 256, 4 * 256
	staged, plain, end := m.local(stagedBytes), pointer("codes"), GP64()
	src = clone(plain)
	MOVQ(src.Base, end)
	CMPQ(argument("pieceStride"), U32(pieceBytes))
	m.unless(JNE, func() { XORQ(end, end) })
	return src, func() {
		CMPQ(src.Base, end)
		m.unless(JNE, func() {
			LEAQ(staged, src.Base)
			row, stride := clone(plain), integer("rowStride")
			for four := range 4 {
				var lines [2][2]vector // two pieces of two rows
				for i := range lines {
					for half := range 2 {
						lines[i][half] = m.do(VBROADCASTI64X4, row.Offset(32*half))
						VINSERTI64X4(U8(1), row.Idx(stride, 1).Offset(32*half), lines[i][half], lines[i][half])
					}
					LEAQ(row.Idx(stride, 2), row.Base)
				}
				for piece := range 4 {
					rows := m.do(VSHUFI64X2, []U8{0x88, 0xDD}[piece%2], lines[1][piece/2], lines[0][piece/2])
					VMOVUPS(rows, src.Offset(piece*pieceBytes+four*m.bytes()))
				}
			}
			advance(plain, 64)
			LEAQ(src.Offset(stagedBytes), end)
		})
	}
}

// nibbleBytes keeps the low (0) or high (1) nibble of every byte.
func (m *machine) nibbleBytes(bytes vector, which int, mask Op) vector {
	if which == 1 {
		bytes = m.do(VPSRLD, U8(4), bytes)
	}
	return m.do(VANDPS, mask, bytes)
}

// byteDecoder loads its tables, and returns what emits the even (0) or odd (1) values of words, doubled and offset.
func (m *machine) byteDecoder() func(words vector, odd int) vector {
	table := m.load(m.byteTable(func(code int) byte { return byte(2*e2m1(code) + weightOffset) }))
	mask := m.load(m.bits(0x0F0F0F0F))
	return func(words vector, odd int) vector { return m.do(VPSHUFB, m.nibbleBytes(words, odd, mask), table) }
}

// floatDecoder loads its tables, and returns what emits the eight values of words.
func (m *machine) floatDecoder() func(words vector, use func(k int, v vector)) {
	if m.wide {
		table := m.load(m.e2m1Table())
		return func(words vector, use func(int, vector)) {
			use(0, m.do(VPERMPS, table, words))
			for k := 1; k < 8; k++ {
				use(k, m.do(VPERMPS, table, m.do(VPSRLD, U8(4*k), words)))
			}
		}
	}
	// Look up both bytes of each bfloat16 and interleave them. The first shuffle keeps that from mixing the lanes.
	part := func(shift int) Mem {
		return m.byteTable(func(code int) byte { return byte(math.Float32bits(e2m1(code)) >> shift) })
	}
	low, high := part(16), part(24)
	order := m.byteTable(func(i int) byte { return byte(i%8/2*4 + i/8*2 + i%2) })
	return func(words vector, use func(int, vector)) {
		bytes := m.do(VPSHUFB, order, words)
		var lows, highs [2]vector
		for odd := range 2 {
			codes := m.nibbleBytes(bytes, odd, m.bits(0x0F0F0F0F))
			lows[odd], highs[odd] = m.do(VPSHUFB, codes, m.load(low)), m.do(VPSHUFB, codes, m.load(high))
		}
		for i, unpack := range []func(...Op){VPUNPCKLBW, VPUNPCKHBW} {
			pairs := [2]vector{m.do(unpack, highs[0], lows[0]), m.do(unpack, highs[1], lows[1])}
			for odd, pair := range pairs {
				use(4*i+odd, m.do(VPSLLD, U8(16), pair))
			}
			for odd, pair := range pairs {
				use(4*i+odd+2, m.do(VANDPS, m.bits(0xFFFF0000), pair))
			}
		}
	}
}

func (m *machine) decodeBytes() {
	m.kernel("decodeBytes", "(tile []byte, "+fp4Source, func() {
		tile, decode := pointer("tile"), m.byteDecoder()
		m.eachPiece(func(word func(int) vector) {
			for i := range 4 {
				words := word(i)
				for odd := range 2 {
					VMOVUPS(decode(words, odd), tile.Offset(2*(2*i+odd)*m.bytes()))
				}
			}
			advance(tile, 16*m.bytes())
		})
	})
}

func (m *machine) decodeFloats(f format) {
	m.kernel("decodeFloats"+f.name, "(tile, scales []float32, "+fp4Source, func() {
		tile, scales, decode := pointer("tile"), pointer("scales"), m.floatDecoder()
		m.eachPiece(func(word func(int) vector) {
			for i := range 4 {
				scale := m.load(scales.Offset(8 * i / f.block * 2 * m.bytes()))
				decode(word(i), func(k int, v vector) { VMOVUPS(m.do(VMULPS, scale, v), tile.Offset(2*k*m.bytes())) })
				advance(tile, 16*m.bytes())
			}
			advance(scales, 32/f.block*2*m.bytes())
		})
	})
}
