//go:build unix

package cpu

import (
	"testing"

	"aiter_go/quant"
)

// The portable kernels for pairs belong to no instruction set, so here they stand in for the real ones.
func TestPortablePairs(t *testing.T) {
	set := available[0]
	if set.panel != 2*sheetRows {
		t.Skip("pairs need the panels of AVX-512")
	}
	withPortablePairs := *set
	withPortablePairs.pairs = &portablePairs
	chosen.Store(&withPortablePairs)
	defer chosen.Store(set)
	for seed, p := range append(products[:6:6], products[:6]...) {
		m := newMaker(t, seed)
		m.checkGemm(m.pairedGemm(p, oneOf(m, 3, 37), 48, 576))
	}
}

// pairedGemm makes a job that the method paired can take.
func (m *maker) pairedGemm(p product, rows, columns, k int) *quant.Gemm {
	job := m.gemm(p, rows, columns, k)
	if p.w == quant.AWQ {
		group := oneOf(m, 32, 64, 96, 160)
		job.W = m.awq(oneOf(m, quant.BF16, quant.F16), job.W.Rows, quant.CeilDiv(k, group), group, m.NormFloat64)
		job.W.ValueType, job.X.K = quant.BF16, job.W.K
	}
	if p.x == quant.Dense {
		job.X.Data = m.floats(quant.BF16, rows, job.X.K, oneOf(m, m.NormFloat64, m.heavyTailed))
	}
	return job
}

func TestPairs(t *testing.T) {
	eachCaseOn(t, pairSets, 40, func(m *maker) {
		p := oneOf(m, products[:6]...)
		shape := oneOf(m, [3]int{2, 16, 2096}, [3]int{17, 133, 544}, [3]int{49, 48, 1320}, [3]int{pairedRows + 30, 21, 512})
		m.checkGemm(m.pairedGemm(p, shape[0], shape[1], shape[2]))
	})
}

// One thread and many columns make the largest tiles, here with the lead of up rows that start within a panel.
func TestLargestTilesFitTheBuffers(t *testing.T) {
	eachCaseOn(t, append(pairSets, "avx512", "avx2"), 1, func(m *maker) {
		for _, p := range []product{products[3], products[5], products[6]} {
			job := m.pairedGemm(p, pairedRows, 2*(4*tileColumns+16), 1056)
			job.Gate, job.Out = quant.Gate{Activation: quant.SiLU}, m.contiguous(quant.BF16, pairedRows, job.W.Rows/2)
			if p.w != quant.AWQ {
				job.W = m.packed(p.w, job.W.Rows, job.W.K, true, true, m.ordinaryScale(p.w))
			}
			m.matchReference(func() { m.must(Backend{}.Gemm(testHost{threads: 8}, job)) },
				func() error { return Backend{}.Gemm(oneThread, job) }, &job.Out)
		}
	})
}
