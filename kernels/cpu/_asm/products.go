package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// Every product adds rows of activations times weights to rows of sums. A lane owns a row of the weights, so nothing
// is ever added across lanes. Direct products decode one vector of rows in registers; the others read a decoded panel.
const productRows = "(sums []float32, sumStride int, x []byte, xStride, rows int, "

// shortRun is the number of products that the direct float kernels sum before they add them to the rest.
const shortRun = 16

// eachHeight emits body for the largest of the heights that still fits, until no rows are left.
func (m *machine) eachHeight(heights []int, body func(height int, sums Mem, x rowCursor)) {
	sums, x, xStride, rows := pointer("sums"), pointer("x"), integer("xStride"), integer("rows")
	for _, height := range heights {
		m.while(rows, height, func() {
			body(height, sums, newRowCursor(x, xStride, height))
			step := GP64()
			IMUL3Q(U8(height), xStride, step)
			ADDQ(step, x.Base)
			IMUL3Q(U8(4*height), integer("sumStride"), step)
			ADDQ(step, sums.Base)
		})
	}
}

// eachSumRow emits body with the address of each row of sums.
func eachSumRow(sums Mem, height int, body func(row int, at Mem)) {
	body(0, sums)
	if height > 1 {
		at, stride := clone(sums), integer("sumStride")
		for row := 1; row < height; row++ {
			LEAQ(at.Idx(stride, 4), at.Base)
			body(row, at)
		}
	}
}

// An adder emits the addition of a * b to each row of sums, and may overwrite a.
type adder func(factors func(row int) (a, b vector))

// direct emits a direct product, with a body for each number of rows.
// Up to heldRows of them keep their sums in registers. If there is a single, that emits the body for one row.
func (m *machine) direct(name string, mostRows, heldRows int, single func(),
	body func(height int, x rowCursor, scales Mem, add adder)) {
	m.kernel(name, productRows+"scales []float32, "+fp4Source, func() {
		for height := 1; height <= mostRows; height++ {
			CMPQ(argument("rows"), U32(height))
			m.unless(JNE, func() {
				if height == 1 && single != nil {
					single()
					return
				}
				x, scales := newRowCursor(pointer("x"), integer("xStride"), height), pointer("scales")
				if height > heldRows {
					body(height, x, scales, func(factors func(int) (vector, vector)) {
						eachSumRow(pointer("sums"), height, func(row int, at Mem) {
							a, b := factors(row)
							m.addProduct(at, a, b)
						})
					})
					return
				}
				sums := make([]vector, height)
				eachSumRow(pointer("sums"), height, func(row int, at Mem) { sums[row] = m.load(at) })
				body(height, x, scales, func(factors func(int) (vector, vector)) {
					for row, sum := range sums {
						a, b := factors(row)
						VFMADD231PS(a, b, sum)
					}
				})
				eachSumRow(pointer("sums"), height, func(row int, at Mem) { VMOVUPS(sums[row], at) })
			})
		}
	})
}

// addProduct adds a * b to memory, and overwrites a.
func (m *machine) addProduct(to Mem, a, b vector) {
	VFMADD213PS(to, b, a)
	VMOVUPS(a, to)
}

// addDot adds products of bytes to a dot product that started from its intBlock's correction.
// AVX2 sums in 16 bits, which may wrap round on the way but hold the end result: at most 16 * 15 * 128.
func (m *machine) addDot(dot, unsigned, signed vector) {
	if m.wide {
		VPDPBUSD(signed, unsigned, dot)
	} else {
		VPADDW(m.do(VPMADDUBSW, signed, unsigned), dot, dot)
	}
}

// addDotOf takes the four signed bytes from memory.
func (m *machine) addDotOf(dot, unsigned vector, signed Mem) {
	if m.wide {
		VPDPBUSD_BCST(signed, unsigned, dot)
	} else {
		m.addDot(dot, unsigned, m.broadcast(signed))
	}
}

func (m *machine) dotToFloat(dot vector) vector {
	if !m.wide {
		dot = m.do(VPMADDWD, m.bits(0x10001), dot)
	}
	return m.do(VCVTDQ2PS, dot)
}

func (m *machine) intDirect(f format) {
	single := func() { m.oneRow(f, 1) }
	m.direct("intDirect"+f.name, 4, pick(m, 2, 4), single, func(height int, x rowCursor, scales Mem, add adder) {
		decode := m.byteDecoder(weightOffset)
		m.eachPiece(func(word func(int) vector) {
			for block := range 32 / f.block {
				at := func(row, offset int) Mem { return x.row(row).Offset(block*(f.block+8) + offset) }
				dots := make([]vector, height)
				for row := range dots {
					dots[row] = m.broadcast(at(row, f.block))
				}
				for i := range f.block / 8 {
					words := word(block*f.block/8 + i)
					for odd := range 2 {
						w := decode(words, odd)
						for row, dot := range dots {
							m.addDotOf(dot, w, at(row, 8*i+4*odd))
						}
					}
				}
				add(func(row int) (vector, vector) {
					unit := m.broadcast(at(row, f.block+4))
					return m.dotToFloat(dots[row]), m.do(VMULPS, scales.Offset(block*2*m.bytes()), unit)
				})
			}
			advance(scales, 32/f.block*2*m.bytes())
			x.advance(32 / f.block * (f.block + 8))
		})
	})
}

func (m *machine) floatDirect(f format) {
	m.direct("floatDirect"+f.name, pick(m, 2, 4), pick(m, 0, 4), nil, func(height int, x rowCursor, scales Mem, add adder) {
		decode := m.floatDecoder()
		m.eachPiece(func(word func(int) vector) {
			for first := 0; first < 32; first += shortRun {
				chains := make([]vector, height)
				for i := first / 8; i < (first+shortRun)/8; i++ {
					decode(word(i), func(k int, w vector) {
						for row := range chains {
							m.addScaled(&chains[row], w, x.row(row).Offset(4*(8*i+k)))
						}
					})
				}
				scale := m.load(scales.Offset(first / f.block * 2 * m.bytes()))
				add(func(row int) (vector, vector) { return chains[row], scale })
			}
			advance(scales, 32/f.block*2*m.bytes())
			x.advance(4 * 32)
		})
	})
}

// addScaled adds v times the float at factor to a sum, which is nil at first.
func (m *machine) addScaled(sum *vector, v vector, factor Mem) {
	switch {
	case *sum == nil:
		*sum = m.do(VMULPS, m.broadcast(factor), v)
	case m.wide:
		VFMADD231PS_BCST(factor, v, *sum)
	default:
		VFMADD231PS(m.broadcast(factor), v, *sum)
	}
}

func (m *machine) intTiled(f format) {
	const signature = productRows + "tile []byte, scales []float32, scaleStride, blocks int, ahead uintptr)"
	m.kernel("intTiled"+f.name, signature, func() {
		m.eachHeight(pick(m, []int{4, 3, 2, 1}, []int{8, 6, 4, 3, 2, 1}), func(height int, sums Mem, x rowCursor) {
			tile, scales, ahead := pointer("tile"), pointer("scales"), Mem{Base: integer("ahead")}
			m.while(integer("blocks"), 1, func() {
				dots := make([][2]vector, height)
				for row := range dots {
					dots[row] = [2]vector{m.broadcast(x.row(row).Offset(f.block)), m.broadcast(x.row(row).Offset(f.block))}
				}
				for step := range f.block / 4 {
					w := [2]vector{m.load(tile.Offset(2 * step * m.bytes())), m.load(tile.Offset((2*step + 1) * m.bytes()))}
					if offset := step * m.bytes(); offset%64 == 0 {
						PREFETCHT1(ahead.Offset(offset))
					}
					for row := range dots {
						four := m.broadcast(x.row(row).Offset(4 * step))
						for side := range w {
							m.addDot(dots[row][side], w[side], four)
						}
					}
				}
				eachSumRow(sums, height, func(row int, at Mem) {
					unit := m.broadcast(x.row(row).Offset(f.block + 4))
					for side, dot := range dots[row] {
						scale := m.do(VMULPS, scales.Offset(side*m.bytes()), unit)
						m.addProduct(at.Offset(side*m.bytes()), m.dotToFloat(dot), scale)
					}
				})
				advance(ahead, f.block*m.lanes)
				advance(tile, 2*f.block*m.lanes)
				LEAQ(scales.Idx(integer("scaleStride"), 4), scales.Base)
				x.advance(f.block + 8)
			})
		})
	})
}

func (m *machine) floatTiled() {
	m.kernel("floatTiled", productRows+"tile, scales []float32, run, runs int)", func() {
		m.eachHeight(pick(m, []int{6, 4, 2, 1}, []int{12, 8, 4, 2, 1}), func(height int, sums Mem, x rowCursor) {
			tile, scales := pointer("tile"), pointer("scales")
			m.while(integer("runs"), 1, func() {
				partial := make([][2]vector, height)
				for row := range partial {
					partial[row] = [2]vector{m.zero(), m.zero()}
				}
				left := integer("run")
				for _, steps := range []int{4, 1} {
					m.while(left, steps, func() {
						for k := range steps {
							w := [2]vector{m.load(tile.Offset(2 * k * m.bytes())), m.load(tile.Offset((2*k + 1) * m.bytes()))}
							for row := range partial {
								value := m.broadcast(x.row(row).Offset(4 * k))
								for side := range w {
									VFMADD231PS(value, w[side], partial[row][side])
								}
							}
						}
						advance(tile, 2*steps*m.bytes())
						x.advance(4 * steps)
					})
				}
				scale := [2]vector{m.load(scales), m.load(scales.Offset(m.bytes()))}
				eachSumRow(sums, height, func(row int, at Mem) {
					for side, sum := range partial[row] {
						m.addProduct(at.Offset(side*m.bytes()), sum, scale[side])
					}
				})
				advance(scales, 2*m.bytes())
			})
		})
	})
}
