package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These kernels are for AVX-512 alone, where one vector holds the 16 weights that a column of AWQ can have in a group.
// To look those up, a lane must own a k and not a column, so a chunk is transposed first, in slabs of 16 rows.
const tableSource = "codes []byte, codeStride int, scales, offsets []float32, "

// tableMaker returns what emits the rounded weights of one of a word's columns, and what moves on to the next word.
func (m *machine) tableMaker(rounder vector) (table func(column int) vector, nextWord func()) {
	scales, offsets := pointer("scales"), pointer("offsets")
	spoiler, everyCode := m.do(VADDPS, m.float(1), rounder), m.do(VCVTDQ2PS, m.table(func(i int) uint32 { return uint32(i) }))
	table = func(column int) vector {
		w := m.broadcast(scales.Offset(4 * column))
		VFMSUB213PS_BCST(offsets.Offset(4*column), everyCode, w)
		rounded := m.do(VMULPS, spoiler, w)
		VFNMADD231PS(rounder, w, rounded)
		return rounded
	}
	return table, func() {
		advance(scales, 4*8)
		advance(offsets, 4*8)
	}
}

// awqLookUp takes 34 vector operations for 128 weights, where rounding each of them takes 49.
func (m *machine) awqLookUp() {
	const slabs, words = 8, 16
	m.kernel("awqLookUp", "(sums, x []float32, "+tableSource+"rounder float32, ahead uintptr, chunks int)", func() {
		staged, sums, codes := m.local(words*slabs*m.bytes()), pointer("sums"), pointer("codes")
		table, nextWord := m.tableMaker(m.scalar("rounder"))
		var x [slabs]vector
		for slab, from := 0, pointer("x"); slab < slabs; slab++ {
			x[slab] = m.load(from.Offset(slab * m.bytes()))
		}
		stride, chunk := integer("codeStride"), GP64()
		XORQ(chunk, chunk)
		prefetchTwo := m.rowPrefetcher(stride, chunk, 4)
		m.while(integer("chunks"), 1, func() {
			rows, to := clone(codes), clone(staged)
			m.times(slabs, func() {
				for word, v := range m.transposeSlab(rows, stride, func(lane int) int { return lane }) {
					VMOVUPS(v, to.Offset(word*slabs*m.bytes()))
				}
				advance(to, m.bytes())
				ADDQ(multiple(stride, 16), rows.Base)
			})
			from := clone(staged)
			m.times(words, func() {
				var dots, held [8]vector
				for slab := range held {
					held[slab] = m.load(from.Offset(slab * m.bytes()))
				}
				for nibble := range 8 {
					if nibble%2 == 0 {
						prefetchTwo(nibble / 2)
					}
					weights := table(awqColumn(nibble))
					for slab, codes := range held {
						if nibble > 0 {
							VPSRLD(U8(4), codes, codes)
						}
						m.addTimes(&dots[awqColumn(nibble)], m.do(VPERMPS, weights, codes), x[slab])
					}
				}
				total := m.totals(dots)
				VADDPS(sums, total.AsY(), total.AsY())
				VMOVUPS(total.AsY(), sums)
				advance(from, slabs*m.bytes())
				advance(sums, 4*8)
				nextWord()
			})
			advance(codes, m.bytes())
		})
	})
}

// awqDecodePairs leaves the transposed codes of each word where the weights of its first two columns will be.
func (m *machine) awqDecodePairs() {
	const signature = "(sheets []byte, " + tableSource + "pieces int, ahead uintptr, chunk, chunks int)"
	const runBytes, wordBytes = 4*sheetBytes + 64, sheetBytes / 2
	m.kernel("awqDecodePairs", signature, func() {
		rows, to, stride := pointer("codes"), pointer("sheets"), integer("codeStride")
		m.while(integer("pieces"), 1, func() {
			for second := range 2 { // rows k and k + 4 make a pair
				for word, v := range m.transposeSlab(rows, stride, func(lane int) int { return lane%4*8 + lane/4 + 4*second }) {
					VMOVUPS(v, to.Offset(word/2*runBytes+word%2*wordBytes+second*m.bytes()))
				}
			}
			advance(to, sheetBytes)
			ADDQ(multiple(stride, 32), rows.Base)
		})
		table, nextWord := m.tableMaker(m.load(m.float(1 << 16)))
		highHalves := m.load(m.wordTable(func(i int) int { return i%16*2 + 1 })) // twice, as a fifth bit also counts
		swapped := m.load(m.byteTable(func(i int) byte { return byte(i ^ 2) }))
		ofFirst, ofSecond := m.mask(0x3333333333333333), m.mask(0xCCCCCCCCCCCCCCCC)
		word, prefetchTwo := pointer("sheets"), m.rowPrefetcher(stride, integer("chunk"), 1)
		m.times(8, func() {
			m.times(2, func() {
				var tables [8]vector
				for column := range tables {
					tables[column] = m.do(VPERMW, table(column), highHalves)
				}
				at := clone(word)
				m.while(integer("pieces"), 1, func() {
					prefetchTwo(0)
					first, second := m.load(at), m.load(at.Offset(m.bytes()))
					halves := [2]vector{m.load(first), second}
					VPSHUFB(swapped, second, ofSecond, halves[0])
					VPSHUFB(swapped, first, ofFirst, halves[1])
					for nibble := range 8 {
						codes, column := halves[nibble/4], awqColumn(nibble)
						if nibble%4 > 0 {
							VPSRLW(U8(4), codes, codes)
						}
						VMOVUPS(m.do(VPERMW, tables[column], codes), at.Offset(column*m.bytes()))
					}
					advance(at, sheetBytes)
				})
				advance(word, wordBytes)
				nextWord()
			})
			advance(word, runBytes-2*wordBytes)
		})
	})
}

func multiple(value reg.Register, factor int) reg.Register {
	result := GP64()
	IMUL3Q(U8(factor), value, result)
	return result
}

// rowPrefetcher returns what emits the prefetches of a chunk, for one of so many pairs of rows from ahead on. After the
// last pair comes the next chunk, and after the last chunk come the next rows.
func (m *machine) rowPrefetcher(stride, chunk reg.Register, pairs int) func(pair int) {
	first, row := Mem{Base: integer("ahead")}, Mem{Base: GP64()}
	return func(pair int) {
		if pair == 0 {
			IMUL3Q(U8(m.bytes()), chunk, row.Base)
			ADDQ(first.Base, row.Base)
		} else {
			LEAQ(row.Idx(stride, 2), row.Base)
		}
		PREFETCHT1(row)
		PREFETCHT1(row.Idx(stride, 1))
		if pair == pairs-1 {
			INCQ(chunk)
			CMPQ(chunk, argument("chunks"))
			m.unless(JL, func() {
				XORQ(chunk, chunk)
				LEAQ(first.Idx(stride, uint8(2*pairs)), first.Base)
			})
		}
	}
}

// transposeSlab returns the 16 words of 16 rows, given the row that each lane is to own.
func (m *machine) transposeSlab(rows Mem, stride reg.Register, rowOf func(lane int) int) (words []vector) {
	var fours [2][2][]vector // by half of the words and of the lanes: words i and i + 4 of eight rows
	for eight := range 2 {
		var halves [2][4]vector
		for i := range 4 {
			low, high := multiple(stride, rowOf(8*eight+i)), multiple(stride, rowOf(8*eight+i+4))
			for half := range halves {
				halves[half][i] = m.do(VBROADCASTI64X4, rows.Idx(low, 1).Offset(32*half))
				VINSERTI64X4(U8(1), rows.Idx(high, 1).Offset(32*half), halves[half][i], halves[half][i])
			}
		}
		for half := range halves {
			fours[half][eight] = m.transposeHalves(halves[half])
		}
	}
	for word := range 16 {
		both := fours[word/8]
		words = append(words, m.do(VSHUFI64X2, []U8{0x88, 0xDD}[word/4%2], both[1][word%4], both[0][word%4]))
	}
	return words
}

// addTimes adds a * b to a sum, which is nil at first.
func (m *machine) addTimes(sum *vector, a, b vector) {
	if *sum == nil {
		*sum = m.do(VMULPS, a, b)
	} else {
		VFMADD231PS(a, b, *sum)
	}
}

// totals returns a vector whose lane i is the sum of all lanes of v[i], for the first eight.
func (m *machine) totals(v [8]vector) vector {
	fold := func(shuffle func(...Op), a, b vector) vector {
		return m.do(VADDPS, m.do(shuffle, U8(0x88), b, a), m.do(shuffle, U8(0xDD), b, a))
	}
	four := func(v []vector) vector { return fold(VSHUFPS, fold(VSHUFPS, v[0], v[1]), fold(VSHUFPS, v[2], v[3])) }
	halves := fold(VSHUFF32X4, four(v[:4]), four(v[4:]))
	return fold(VSHUFF32X4, halves, halves)
}
