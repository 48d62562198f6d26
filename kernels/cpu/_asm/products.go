package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// Every product adds rows of activations times one panel of weights to rows of sums. A lane owns a row of the
// weights, so nothing is ever added across lanes.
const (
	productRows    = "(sums []float32, sumStride int, x []byte, xStride, rows int, "
	packedProduct  = productRows + "codes []byte, scales []float32, blocks int, ahead uintptr)"
	decodedProduct = productRows + "tile []float32, depth int)"
)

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

// eachBlock emits body for every block of a packed panel. A block of x takes xBytes.
func (m *machine) eachBlock(f format, x rowCursor, xBytes int, body func(codes, scales Mem)) {
	codes, scales, ahead := pointer("codes"), pointer("scales"), Mem{Base: integer("ahead")}
	m.while(integer("blocks"), 1, func() {
		body(codes, scales)
		prefetch(ahead, f.block*m.lanes)
		advance(codes, f.block*m.lanes)
		advance(scales, 2*m.bytes())
		x.advance(xBytes)
	})
}

// intProduct multiplies doubled E2M1 values as bytes, the weights with 12 added to make them unsigned.
// AVX2 sums a block in 16 bits, which hold its largest sum, 9216.
func (m *machine) intProduct(f format) {
	m.kernel("intProduct"+f.name, packedProduct, func() {
		block := m.intBlock(f)
		m.eachHeight(pick(m, []int{4, 3, 2, 1}, []int{8, 6, 4, 3, 2, 1}), func(height int, sums Mem, x rowCursor) {
			m.eachBlock(f, x, f.block+8, func(codes, scales Mem) { block(height, sums, x, codes, scales) })
		})
	})
	m.kernel("intPartials"+f.name, packedProduct, func() {
		block, x := m.intBlock(f), newRowCursor(pointer("x"), nil, 1)
		partial, next := m.partials(pointer("sums"))
		m.eachBlock(f, x, f.block+8, func(codes, scales Mem) {
			block(1, partial, x, codes, scales)
			next()
		})
	})
}

// intBlock loads its constants, and returns what emits the product of one block.
func (m *machine) intBlock(f format) func(height int, sums Mem, x rowCursor, codes, scales Mem) {
	table, mask := m.unsignedTable(), m.load(m.bits(0x0F0F0F0F))
	return func(height int, sums Mem, x rowCursor, codes, scales Mem) {
		dots := make([][2]vector, height)
		for step := range f.block / 4 {
			var w [2]vector
			for side := range w {
				words := m.load(codes.Offset((step/2*2 + side) * m.bytes()))
				w[side] = m.do(VPSHUFB, m.nibbleBytes(words, step%2, mask), table)
			}
			for row := range dots {
				four := m.broadcast(x.row(row).Offset(4 * step))
				for side := range w {
					dots[row][side] = m.addDot(dots[row][side], w[side], four, x.row(row).Offset(f.block))
				}
			}
		}
		eachSumRow(sums, height, func(row int, at Mem) {
			xScale := m.broadcast(x.row(row).Offset(f.block + 4))
			for side, dot := range dots[row] {
				if !m.wide {
					dot = m.do(VPMADDWD, m.bits(0x10001), dot)
					VPADDD(m.broadcast(x.row(row).Offset(f.block)), dot, dot)
				}
				scale := m.do(VMULPS, scales.Offset(side*m.bytes()), xScale)
				m.addProduct(at.Offset(side*m.bytes()), m.do(VCVTDQ2PS, dot), scale)
			}
		})
	}
}

func (m *machine) unsignedTable() vector {
	return m.load(m.byteTable(func(code int) byte { return byte(2*e2m1(code) + 12) }))
}

// addDot adds products of bytes to dot, which is nil at first. AVX-512 then starts from the word at correction.
func (m *machine) addDot(dot, unsigned vector, signed Op, correction Mem) vector {
	switch {
	case m.wide:
		if dot == nil {
			dot = m.broadcast(correction)
		}
		VPDPBUSD(signed, unsigned, dot)
	case dot == nil:
		dot = m.do(VPMADDUBSW, signed, unsigned)
	default:
		VPADDW(m.do(VPMADDUBSW, signed, unsigned), dot, dot)
	}
	return dot
}

// addProduct adds a * b to memory, and overwrites a.
func (m *machine) addProduct(to Mem, a, b vector) {
	VFMADD213PS(to, b, a)
	VMOVUPS(a, to)
}

// floatProduct decodes weights in registers. Four chains of sums hide the latency, and keep rounding errors small.
func (m *machine) floatProduct(f format) {
	m.kernel("floatProduct"+f.name, packedProduct, func() {
		decode := m.floatDecoder()
		m.eachHeight(pick(m, []int{2, 1}, []int{4, 2, 1}), func(height int, sums Mem, x rowCursor) {
			m.eachBlock(f, x, 4*f.block, func(codes, scales Mem) {
				for side := range 2 {
					chains := make([][4]vector, height)
					for word := range f.block / 8 {
						decode(codes.Offset((2*word+side)*m.bytes()), func(k int, w vector) {
							for row := range chains {
								m.addScaled(&chains[row][k%4], w, x.row(row).Offset(4*(8*word+k)))
							}
						})
					}
					eachSumRow(sums, height, func(row int, at Mem) {
						c := chains[row]
						sum := m.do(VADDPS, m.do(VADDPS, c[0], c[1]), m.do(VADDPS, c[2], c[3]))
						m.addProduct(at.Offset(side*m.bytes()), sum, m.load(scales.Offset(side*m.bytes())))
					})
				}
			})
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

func (m *machine) tileProduct() {
	m.kernel("tileProduct", decodedProduct, func() {
		m.eachHeight(pick(m, []int{6, 4, 2, 1}, []int{12, 8, 4, 2, 1}), func(height int, sums Mem, x rowCursor) {
			partial := make([][2]vector, height)
			for row := range partial {
				for side := range 2 {
					partial[row][side] = m.load(m.bits(0))
				}
			}
			tile := pointer("tile")
			m.while(integer("depth"), 1, func() {
				w := [2]vector{m.load(tile), m.load(tile.Offset(m.bytes()))}
				for row := range partial {
					value := m.broadcast(x.row(row))
					for side := range w {
						VFMADD231PS(value, w[side], partial[row][side])
					}
				}
				advance(tile, 2*m.bytes())
				x.advance(4)
			})
			eachSumRow(sums, height, func(row int, at Mem) {
				for side, sum := range partial[row] {
					VMOVUPS(m.do(VADDPS, at.Offset(side*m.bytes()), sum), at.Offset(side*m.bytes()))
				}
			})
		})
	})
}
