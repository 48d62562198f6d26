package main

import (
	. "github.com/mmcloughlin/avo/build"
)

// awq writes the kernels that decode rows of AWQ words, and either store the weights or multiply by them.
func (m *machine) awq() {
	const source = "codes []byte, codeStride int, zeros, scales []float32, rounder float32, depth, panels int)"
	for _, name := range []string{"awqExpand", "awqDecode"} {
		m.kernel(name, "(dst []float32, rowStride, panelStride int, "+source, func() {
			row, rowStride, panelStride := pointer("dst"), integer("rowStride"), integer("panelStride")
			m.eachAWQRow(name == "awqDecode", func(eachPanel func(func(w [2]vector))) {
				dst := clone(row)
				eachPanel(func(w [2]vector) {
					VMOVUPS(w[0], dst)
					VMOVUPS(w[1], dst.Offset(m.bytes()))
					LEAQ(dst.Idx(panelStride, 4), dst.Base)
				})
				LEAQ(row.Idx(rowStride, 4), row.Base)
			})
		})
	}
	m.kernel("awqProduct", "(sums, x []float32, "+source, func() {
		x := pointer("x")
		m.eachAWQRow(true, func(eachPanel func(func(w [2]vector))) {
			sums, value := pointer("sums"), m.broadcast(x)
			eachPanel(func(w [2]vector) {
				m.addProduct(sums, w[0], value)
				m.addProduct(sums.Offset(m.bytes()), w[1], value)
				advance(sums, 2*m.bytes())
			})
			advance(x, 4)
		})
	})
}

// eachAWQRow emits body for every k. The body gets the loop over that row's panels.
func (m *machine) eachAWQRow(round bool, body func(eachPanel func(use func(w [2]vector)))) {
	row, stride := pointer("codes"), integer("codeStride")
	rounder, low := m.scalar("rounder"), m.load(m.bits(15))
	nibbles := m.nibbleLoader(func(i int) int { return i%2*16 + i/2*4 })
	m.while(integer("depth"), 1, func() {
		body(func(use func([2]vector)) {
			codes, zeros, scales := clone(row), pointer("zeros"), pointer("scales")
			m.while(integer("panels"), 1, func() {
				PREFETCHT0(codes.Idx(stride, 8)) // the processor's own prefetcher does not follow strides of a page
				var w [2]vector
				for side := range w {
					code := nibbles(codes.Offset(side * m.lanes / 2))
					steps := m.do(VSUBPS, zeros.Offset(side*m.bytes()), m.do(VCVTDQ2PS, m.do(VANDPS, low, code)))
					w[side] = m.do(VMULPS, scales.Offset(side*m.bytes()), steps)
					if round { // w * rounder + w has no room for the low bits of w
						sum := m.load(w[side])
						VFMADD231PS(rounder, w[side], sum)
						VFNMADD231PS(rounder, w[side], sum)
						w[side] = sum
					}
				}
				use(w)
				advance(codes, m.lanes)
				advance(zeros, 2*m.bytes())
				advance(scales, 2*m.bytes())
			})
		})
		ADDQ(stride, row.Base)
	})
}
