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

// loadEight loads a piece of eight rows. Rows i and i + 4 share a register.
func loadEight(rows [4]vector, src rowCursor) {
	for i, both := range rows {
		VBROADCASTF128(src.row(i), both)
		VINSERTF128(U8(1), src.row(i+4), both, both)
	}
}

// transposeEight returns the four words of a piece of eight rows.
func (m *machine) transposeEight(src rowCursor) []vector {
	rows := [4]vector{YMM(), YMM(), YMM(), YMM()}
	loadEight(rows, src)
	return m.transposeHalves(rows)
}

func (m *machine) transposeHalves(rows [4]vector) (words []vector) {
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
	use := m.prefetching()
	if !m.wide {
		src := newRowCursor(pointer("codes"), integer("rowStride"), 8)
		m.while(integer("pieces"), 1, func() {
			use(m.transposeEight(src), body)
			src.advanceBy(argument("pieceStride"))
		})
		return
	}
	var pairs [2]vector // two words of the eight rows in two vectors
	for i := range pairs {
		pairs[i] = m.load(m.table(func(lane int) uint32 { return uint32(lane%8*4 + lane/8 + 2*i) }))
	}
	pieces := integer("pieces")
	src, refill := m.shuffledPieces(pieces)
	m.while(pieces, 1, func() {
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
		use(words, body)
	})
}

// eachPieceEarly is eachPiece for a body that says when to load the next piece. There must be at least one.
func (m *machine) eachPieceEarly(body func(word func(i int) vector, loadNext func())) {
	if m.wide {
		m.eachPiece(func(word func(int) vector) { body(word, func() {}) })
		return
	}
	use, src := m.prefetching(), newRowCursor(pointer("codes"), integer("rowStride"), 8)
	rows, pieces := [4]vector{YMM(), YMM(), YMM(), YMM()}, integer("pieces")
	loadEight(rows, src)
	m.while(pieces, 1, func() {
		use(m.transposeHalves(rows), func(word func(int) vector) {
			body(word, func() {
				step := integer("pieceStride")
				TESTQ(pieces, pieces)
				CMOVQEQ(pieces, step) // the last piece is loaded twice
				src.advanceBy(step)
				loadEight(rows, src)
			})
		})
	})
}

// prefetching returns what emits the body of a piece, given its words.
//
// The lines of each window of four pages are asked for from those pages in turn. The processor's own prefetcher then
// runs ahead in all four: two cores of a Sapphire Rapids read 21 GB/s in place of 16.
func (m *machine) prefetching() func(words []vector, body func(word func(i int) vector)) {
	const pageBytes, windowBytes = 4096, 4 * 4096
	ahead := Mem{Base: integer("ahead")}
	return func(words []vector, body func(func(int) vector)) {
		window, line := clone(ahead), clone(ahead).Base
		ANDQ(I32(-windowBytes), window.Base)
		SHRQ(U8(2), line)
		ANDQ(U32(pageBytes-64), line)
		if !m.wide { // a piece has two lines, so every other one takes the last two pages
			half := clone(ahead).Base
			ANDQ(U32(128), half)
			IMUL3Q(U8(2*pageBytes/128), half, half)
			ADDQ(half, line)
		}
		body(func(i int) vector {
			if offset := i * m.bytes(); offset%64 == 0 {
				PREFETCHT1(window.Idx(line, 1).Offset(offset / 64 * pageBytes))
			}
			return words[i]
		})
		advance(ahead, 4*m.bytes())
	}
}

// shuffledPieces returns a cursor over 16 rows in the shuffled layout, and what must be emitted before each piece, when
// pieces counts those after it.
//
// Plain rows are shuffled into a ring, a whole cache line of each at a time: when their stride is a power of 2, the
// 16 lines overflow a set of the L1 cache. That reads up to three pieces too far. Each piece shuffles four rows of the
// next lines, which hides the wait for the L2 cache.
func (m *machine) shuffledPieces(pieces reg.Register) (src Mem, refill func()) {
	const pieceBytes, lineBytes = 256, 4 * 256
	ring, plain := m.localAligned(2*lineBytes, 4*lineBytes), pointer("codes")
	src = clone(plain)
	ifPlain := func(body func()) {
		CMPQ(argument("pieceStride"), U32(pieceBytes))
		m.unless(JE, body)
	}
	shuffleFour := func(to Mem) {
		stride := integer("rowStride")
		var lines [2][2]vector // two pieces of two rows
		for i := range lines {
			for half := range 2 {
				lines[i][half] = m.do(VBROADCASTI64X4, plain.Offset(32*half))
				VINSERTI64X4(U8(1), plain.Idx(stride, 1).Offset(32*half), lines[i][half], lines[i][half])
			}
			LEAQ(plain.Idx(stride, 2), plain.Base)
		}
		for piece := range 4 {
			VMOVUPS(m.do(VSHUFI64X2, []U8{0x88, 0xDD}[piece%2], lines[1][piece/2], lines[0][piece/2]), to.Offset(piece*pieceBytes))
		}
	}
	ifPlain(func() {
		TESTQ(pieces, pieces)
		m.unless(JE, func() {
			MOVQ(ring.Base, src.Base)
			for four := range 4 {
				shuffleFour(src.Offset(four * m.bytes()))
			}
		})
	})
	return src, func() {
		ifPlain(func() {
			ANDQ(I32(^(2 * lineBytes)), src.Base) // the ring's alignment makes this wrap round
			four, to := clone(src).Base, clone(src)
			SHRQ(U8(8), four)
			ANDQ(U8(3), four)
			m.unless(JNE, func() { // on to the next line of the first row
				back := integer("rowStride")
				SHLQ(U8(4), back)
				SUBQ(back, plain.Base)
				advance(plain, 64)
			})
			left := clone(Mem{Base: pieces}.Idx(four, 1)).Base
			CMPQ(left, U8(4))
			m.unless(JL, func() { // there are pieces in the next lines
				ANDQ(I32(-lineBytes), to.Base)
				XORQ(U32(lineBytes), to.Base)
				SHLQ(U8(6), four)
				ADDQ(four, to.Base)
				shuffleFour(to)
			})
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
func (m *machine) byteDecoder(offset int) func(words vector, odd int) vector {
	table := m.load(m.byteTable(func(code int) byte { return byte(int(2*e2m1(code)) + offset) }))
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
		tile, decode := pointer("tile"), m.byteDecoder(weightOffset)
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
