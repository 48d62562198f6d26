package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// tryGrids takes four vectors of blocks at a time, as each weight must wait for the one before it.
func (m *machine) tryGrids() {
	const signature = "(levels, errors, grids, weights, importance, feedback []float32, mask uint32, rounder float32)"
	const rowBytes, vectors = 4 * 64, 4
	const steps, lowest, highest, losses = 0, rowBytes, 2 * rowBytes, 3 * rowBytes
	m.kernel("tryGrids", signature, func() {
		growth := GP64() // of a row of feedback over the one before: 1, or 0 without feedback
		XORL(growth.As32(), growth.As32())
		CMPQ(Load(Param("feedback").Len(), GP64()), Imm(0))
		SETNE(growth.As8())
		for start := 0; start < rowBytes; start += vectors * m.bytes() {
			each := func(do func(v, offset int)) {
				for v := range vectors {
					do(v, start+v*m.bytes())
				}
			}
			levels, errors, grids, weights := pointer("levels"), pointer("errors"), pointer("grids"), pointer("weights")
			importance, feedback, earlier := pointer("importance"), pointer("feedback"), GP64()
			XORL(earlier.As32(), earlier.As32())
			var inverses, targets [vectors]vector
			each(func(v, offset int) {
				inverses[v] = m.do(VDIVPS, grids.Offset(steps+offset), m.load(m.float(1)))
				VMOVUPS(m.load(m.float(0)), grids.Offset(losses+offset))
			})
			m.while(Load(Param("importance").Len(), GP64()), 1, func() {
				each(func(v, offset int) { targets[v] = m.load(weights.Offset(offset)) })
				past, left := pointer("errors"), GP64()
				MOVQ(earlier, left)
				m.while(left, 1, func() {
					factor := m.broadcast(feedback)
					each(func(v, offset int) { VADDPS(m.do(VMULPS, past.Offset(offset), factor), targets[v], targets[v]) })
					advance(feedback, 4)
					advance(past, rowBytes)
				})
				mask, rounder, weight := m.scalar("mask"), m.scalar("rounder"), m.broadcast(importance)
				each(func(v, offset int) {
					level := m.do(VMULPS, inverses[v], targets[v])
					VMINPS(grids.Offset(highest+offset), level, level)
					VMAXPS(grids.Offset(lowest+offset), level, level)
					magic := m.do(VMULPS, rounder, m.do(VMAXPS, m.float(1), m.do(VANDPS, mask, level)))
					VSUBPS(magic, m.do(VADDPS, magic, level), level)
					VMOVUPS(level, levels.Offset(offset))
					rounded := m.do(VMULPS, grids.Offset(steps+offset), level)
					VMOVUPS(m.do(VSUBPS, rounded, m.load(weights.Offset(offset))), errors.Offset(offset))
					miss := m.do(VSUBPS, rounded, targets[v])
					loss := m.do(VADDPS, grids.Offset(losses+offset), m.do(VMULPS, weight, m.do(VMULPS, miss, miss)))
					VMOVUPS(loss, grids.Offset(losses+offset))
				})
				for _, row := range []Mem{levels, errors, weights} {
					advance(row, rowBytes)
				}
				advance(importance, 4)
				ADDQ(growth, earlier)
			})
		}
	})
}
