package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

func (m *machine) sigmoidGate() {
	const signature = "(dst, gates, ups []float32, limit, linear, cubic, upOffset float32, count int)"
	m.kernel("sigmoidGate", signature, func() {
		dst, gates, ups := pointer("dst"), pointer("gates"), pointer("ups")
		limit, linear, cubic, upOffset := m.scalar("limit"), m.scalar("linear"), m.scalar("cubic"), m.scalar("upOffset")
		lowest := m.do(VXORPS, m.bits(1<<31), limit)
		m.while(integer("count"), m.lanes, func() {
			// A minimum or maximum with NaN is its first operand here.
			g, u := m.do(VMINPS, gates, limit), m.do(VMAXPS, m.do(VMINPS, ups, limit), lowest)
			factor := m.do(VMULPS, cubic, g)
			VFMADD213PS(linear, g, factor)
			decay := m.exp(m.do(VXORPS, m.bits(1<<31), m.do(VMULPS, factor, g)))
			VMOVUPS(m.do(VMULPS, m.do(VADDPS, upOffset, u), m.do(VDIVPS, m.do(VADDPS, m.float(1), decay), g)), dst)
			for _, p := range []Mem{dst, gates, ups} {
				advance(p, m.bytes())
			}
		})
	})
}

// exp is 2^n * e^r, with Taylor's series for |r| <= ln(2) / 2. It overflows as it should, but stays above e^-20, which
// is lost when 1 is added.
func (m *machine) exp(x vector) vector {
	const lnHigh = 0.693359375 // has few bits, so that its product with n is exact
	r := m.do(VMINPS, m.float(89), m.do(VMAXPS, m.float(-20), x))
	whole := m.do(VCVTPS2DQ, m.do(VMULPS, m.float(math.Log2E), r))
	n := m.do(VCVTDQ2PS, whole)
	VFNMADD231PS(m.float(lnHigh), n, r)
	VFNMADD231PS(m.float(math.Ln2-lnHigh), n, r)
	sum := m.load(m.float(1.0 / 5040))
	for _, factorial := range []float32{720, 120, 24, 6, 2, 1, 1} {
		VFMADD213PS(m.float(1/factorial), r, sum)
	}
	return m.do(VMULPS, m.do(VPSLLD, U8(23), m.do(VPADDD, m.bits(127), whole)), sum)
}
