package main

import (
	. "github.com/mmcloughlin/avo/build"
)

// awq writes the kernels that decode rows of AWQ words, and either store the weights or multiply by them.
func (m *machine) awq() {
	const source = "codes []byte, codeStride int, zeros, scales []float32, depth, panels int)"
	for _, dtype := range []string{"BF16", "F16"} {
		m.kernel("awqDecode"+dtype, "(dst []float32, rowStride, panelStride int, "+source, func() {
			row, rowStride, panelStride := pointer("dst"), integer("rowStride"), integer("panelStride")
			m.eachAWQRow(dtype, func(eachPanel func(func(w [2]vector))) {
				dst := clone(row)
				eachPanel(func(w [2]vector) {
					VMOVUPS(w[0], dst)
					VMOVUPS(w[1], dst.Offset(m.bytes()))
					LEAQ(dst.Idx(panelStride, 4), dst.Base)
				})
				LEAQ(row.Idx(rowStride, 4), row.Base)
			})
		})
		m.kernel("awqProduct"+dtype, "(sums, x []float32, "+source, func() {
			x := pointer("x")
			m.eachAWQRow(dtype, func(eachPanel func(func(w [2]vector))) {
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
}

// eachAWQRow emits body for every k. The body gets the loop over that row's panels.
func (m *machine) eachAWQRow(dtype string, body func(eachPanel func(use func(w [2]vector)))) {
	row, stride := pointer("codes"), integer("codeStride")
	m.while(integer("depth"), 1, func() {
		body(func(use func([2]vector)) {
			codes, zeros, scales := clone(row), pointer("zeros"), pointer("scales")
			m.while(integer("panels"), 1, func() {
				PREFETCHT0(codes.Idx(stride, 8)) // the processor's own prefetcher does not follow strides of a page
				var w [2]vector
				for side := range w {
					code := m.nibbles(codes.Offset(side*m.lanes/2), func(i int) int { return i%2*16 + i/2*4 })
					steps := m.do(VSUBPS, zeros.Offset(side*m.bytes()), m.do(VCVTDQ2PS, m.do(VANDPS, m.bits(15), code)))
					w[side] = m.round(dtype, m.do(VMULPS, scales.Offset(side*m.bytes()), steps))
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

// round returns the nearest values of a 16-bit type, as float32.
func (m *machine) round(dtype string, v vector) vector {
	if dtype == "BF16" {
		return m.do(VANDPS, m.bits(0xFFFF0000), m.roundBF16(v))
	}
	half := m.half()
	VCVTPS2PH(toNearestEven, v, half)
	return m.do(VCVTPH2PS, half)
}
