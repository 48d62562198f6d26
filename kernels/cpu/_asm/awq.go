package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The products take AWQ's columns in chunks: a vector of words. They give eight vectors, and lane i of vector c is
// column c of word i. Scales and sums come in that order. Each load of codes prefetches those ahead bytes further on.
const awqSource = "codes []byte, codeStride int, zeros []byte, ahead int"

// awqColumn returns the column of a word's nibble.
func awqColumn(nibble int) int { return nibble%4*2 + nibble/4 }

func (m *machine) awq() {
	m.awqExpand()
	m.awqFloatKernels()
	m.awqIntKernels()
	m.awqDecodeInt16()
}

// awqExpand decodes a row in the order of its columns.
func (m *machine) awqExpand() {
	m.kernel("awqExpand", "(dst []float32, codes []byte, zeros, scales []float32, count int)", func() {
		dst, codes, zeros, scales := pointer("dst"), pointer("codes"), pointer("zeros"), pointer("scales")
		nibbles := m.nibbleLoader(func(i int) int { return i%2*16 + i/2*4 })
		m.while(integer("count"), m.lanes, func() {
			steps := m.do(VSUBPS, zeros, m.do(VCVTDQ2PS, m.do(VANDPS, m.bits(15), nibbles(codes))))
			VMOVUPS(m.do(VMULPS, scales, steps), dst)
			advance(codes, m.lanes/2)
			for _, p := range []Mem{dst, zeros, scales} {
				advance(p, m.bytes())
			}
		})
	})
}

// A nibbleRun is up to three nibbles of a word, from first on, that are moved to the top of a mantissa together. As
// floats they then have a power of 2 added, and need at most 13 bits, so that their product with a 16-bit scale is exact.
type nibbleRun struct{ first, count int }

var nibbleRuns = []nibbleRun{{0, 3}, {3, 3}, {6, 2}}

const lowestNibbleBit = 11

// An awqDecoder emits the rounded weights of some runs of nibbles, in any row of a chunk.
type awqDecoder struct {
	*machine
	runs           []nibbleRun
	masks          [3]Op
	scales, biases [8]Op // by column, times the rounder
	spoiler        vector
}

// newAWQDecoder keeps its constants in registers as far as they go, and the others in 16 vectors at spill.
func (m *machine) newAWQDecoder(zeros, scales, spill, rounder Mem) *awqDecoder {
	d := &awqDecoder{machine: m, runs: nibbleRuns}
	for i := range d.masks {
		bit := lowestNibbleBit + 4*i
		d.masks[i] = m.load(m.bits(uint32(127+23-bit)<<23 | 15<<bit))
	}
	factor := m.broadcast(rounder)
	d.biased(zeros, func(column int, zero vector) {
		scale := m.do(VMULPS, scales.Offset(column*m.bytes()), factor)
		d.scales[column], d.biases[column] = scale, spill.Offset(column*m.bytes())
		VMOVUPS(m.do(VMULPS, scale, zero), d.biases[column])
		if !m.wide {
			d.scales[column] = spill.Offset((8 + column) * m.bytes())
			VMOVUPS(scale, d.scales[column])
		}
	})
	// The rounder is a power of 2, whose inverse has the opposite exponent.
	d.spoiler = m.do(VADDPS, m.float(1), m.do(VPSUBD, factor, m.load(m.bits(254<<23))))
	return d
}

// biased emits each nibble of the words at from as a float, plus the power of 2 of its column.
func (d *awqDecoder) biased(from Mem, use func(column int, v vector)) {
	for _, run := range d.runs {
		shift, by := VPSLLD, lowestNibbleBit-4*run.first
		if by < 0 {
			shift, by = VPSRLD, -by
		}
		moved := d.do(shift, U8(by), d.load(from))
		VORPS(d.bits(0x7F800000), moved, moved)
		for i := range run.count {
			use(awqColumn(run.first+i), d.do(VANDPS, d.masks[i], moved))
		}
	}
}

// weights emits a row. With u for a weight times the rounder, u * (1 + 1 / rounder) has no room for its low bits.
func (d *awqDecoder) weights(row Mem, use func(column int, w vector)) {
	d.biased(row, func(column int, u vector) {
		scale, held := d.scales[column].(vector)
		if !held {
			scale = d.load(d.scales[column])
		}
		VFMSUB213PS(d.biases[column], scale, u)
		use(column, d.do(VSUBPS, u, d.do(VMULPS, d.spoiler, u)))
	})
}

// eachAWQRow emits body for every row of a chunk.
func (m *machine) eachAWQRow(first Mem, body func(row Mem)) {
	codes, ahead := clone(first), integer("ahead")
	m.while(integer("depth"), 1, func() {
		PREFETCHT1(codes.Idx(ahead, 1))
		body(codes)
		ADDQ(argument("codeStride"), codes.Base)
	})
}

// eachChunk emits body for every chunk of a direct product.
func (m *machine) eachChunk(body func(sums, codes, zeros, scales Mem)) {
	sums, codes, zeros, scales := pointer("sums"), pointer("codes"), pointer("zeros"), pointer("scales")
	m.while(integer("chunks"), 1, func() {
		body(sums, codes, zeros, scales)
		advance(codes, m.bytes())
		advance(zeros, m.bytes())
		advance(sums, 8*m.bytes())
		advance(scales, 8*m.bytes())
	})
}

// tileColumn returns where a column's vector lies in the four panels of a chunk.
func (m *machine) tileColumn(panels rowCursor, column int) Mem {
	return panels.row(column / 2).Offset(column % 2 * m.bytes())
}

func (m *machine) awqFloatKernels() {
	const source = awqSource + ", scales []float32, rounder float32, depth"
	m.kernel("awqFloatDirect", "(sums, x []float32, "+source+", chunks int)", func() {
		spill := m.local(16 * m.bytes())
		m.eachChunk(func(sums, codes, zeros, scales Mem) {
			d, x := m.newAWQDecoder(zeros, scales, spill, argument("rounder")), pointer("x")
			var partial [8]vector
			for column := range partial {
				partial[column] = m.zero()
			}
			m.eachAWQRow(codes, func(row Mem) {
				value := m.broadcast(x)
				d.weights(row, func(column int, w vector) { VFMADD231PS(value, w, partial[column]) })
				advance(x, 4)
			})
			for column, sum := range partial {
				VMOVUPS(m.do(VADDPS, sums.Offset(column*m.bytes()), sum), sums.Offset(column*m.bytes()))
			}
		})
	})
	m.kernel("awqDecodeFloats", "(tile []byte, panelBytes int, "+source+" int)", func() {
		panels, spill := newRowCursor(pointer("tile"), integer("panelBytes"), 4), m.local(16*m.bytes())
		d := m.newAWQDecoder(pointer("zeros"), pointer("scales"), spill, argument("rounder"))
		m.eachAWQRow(pointer("codes"), func(row Mem) {
			d.weights(row, func(column int, w vector) { VMOVUPS(w, m.tileColumn(panels, column)) })
			panels.advance(2 * m.bytes())
		})
	})
}

// nibbleQuads emits each column of four rows of words, with a byte for each row in every lane.
func (m *machine) nibbleQuads(rows [4]Mem, use func(column int, v vector)) {
	byPosition := m.byteTable(func(i int) byte { return byte(i%4*4 + i/4) })
	var pairs [2][2]vector
	for i := range pairs {
		a, b := m.do(VPSHUFB, byPosition, m.load(rows[2*i])), m.do(VPSHUFB, byPosition, m.load(rows[2*i+1]))
		pairs[i] = [2]vector{m.do(VPUNPCKLBW, b, a), m.do(VPUNPCKHBW, b, a)}
	}
	for position := range 4 {
		unpack := []func(...Op){VPUNPCKLWD, VPUNPCKHWD}[position%2]
		bytes := m.do(unpack, pairs[1][position/2], pairs[0][position/2])
		for high := range 2 {
			use(awqColumn(2*position+high), m.nibbleBytes(bytes, high, m.bits(0x0F0F0F0F)))
		}
	}
}

// eachAWQStep emits body for every four rows of a chunk, in the order of an intBlock. The body gets what emits their
// codes, less the zero points and plus weightOffset.
func (m *machine) eachAWQStep(first, zeros, offsets Mem, depth reg.Register,
	body func(weights func(func(int, vector)))) {
	m.nibbleQuads([4]Mem{zeros, zeros, zeros, zeros}, func(column int, zero vector) {
		VMOVUPS(m.do(VPSUBB, zero, m.load(m.bits(weightOffset*0x01010101))), offsets.Offset(column*m.bytes()))
	})
	codes, ahead, stride := clone(first), integer("ahead"), integer("codeStride")
	m.while(depth, 8, func() {
		for range 2 {
			third, next := clone(codes.Idx(stride, 4)), clone(codes.Idx(ahead, 1))
			body(func(use func(int, vector)) {
				m.nibbleQuads([4]Mem{codes, codes.Idx(stride, 2), third, third.Idx(stride, 2)}, func(column int, v vector) {
					if column%4 < 2 { // every other one that comes
						PREFETCHT1(next)
						LEAQ(next.Idx(stride, 2), next.Base)
					}
					use(column, m.do(VPADDB, offsets.Offset(column*m.bytes()), v))
				})
			})
			ADDQ(stride, codes.Base)
		}
		LEAQ(codes.Idx(stride, 2), codes.Base)
		LEAQ(codes.Idx(stride, 4), codes.Base)
	})
}

func (m *machine) awqIntKernels() {
	const block = 32
	m.kernel("awqIntDirect", "(sums []float32, x []byte, "+awqSource+", scales []float32, chunks int)", func() {
		offsets := m.local(8 * m.bytes())
		m.eachChunk(func(sums, codes, zeros, scales Mem) {
			x, depth := pointer("x"), GP64()
			var dots [8]vector
			for column := range dots {
				dots[column] = m.broadcast(x.Offset(block))
			}
			MOVQ(U32(block), depth)
			m.eachAWQStep(codes, zeros, offsets, depth, func(weights func(func(int, vector))) {
				weights(func(column int, w vector) { m.addDotOf(dots[column], w, x) })
				advance(x, 4)
			})
			unit := m.broadcast(x.Offset(4))
			for column, dot := range dots {
				scale := m.do(VMULPS, scales.Offset(column*m.bytes()), unit)
				m.addProduct(sums.Offset(column*m.bytes()), m.dotToFloat(dot), scale)
			}
		})
	})
	m.kernel("awqDecodeBytes", "(tile []byte, panelBytes int, "+awqSource+", depth int)", func() {
		panels, offsets := newRowCursor(pointer("tile"), integer("panelBytes"), 4), m.local(8*m.bytes())
		m.eachAWQStep(pointer("codes"), pointer("zeros"), offsets, integer("depth"), func(weights func(func(int, vector))) {
			weights(func(column int, w vector) { VMOVUPS(w, m.tileColumn(panels, column)) })
			panels.advance(2 * m.bytes())
		})
	})
}
