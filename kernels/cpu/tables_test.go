//go:build unix

package cpu

import (
	"math"
	"testing"

	"aiter_go/quant"
)

func (m *maker) expectMethod(job *quant.Gemm, want method) {
	if got, _ := newCall(oneThread).chooseMethod(job, &job.W); got != want {
		m.Fatalf("got method %d, want %d", got, want)
	}
}

func TestTables(t *testing.T) {
	eachCaseOn(t, []string{"avx512", "portable"}, 24, func(m *maker) {
		dtype, group := oneOf(m, quant.BF16, quant.F16), oneOf(m, 1, 1, 3)*tableDepth
		columns := oneOf(m, 8, 136, maxChunk, segment+maxChunk+8, maxStrip+24)
		job := &quant.Gemm{W: m.awq(dtype, columns, oneOf(m, 1, 2, 5), group, m.heavyTailed), Alpha: 1}
		job.X = quant.Operand{Rows: 1, K: job.W.K, Data: m.floats(dtype, 1, job.W.K, m.heavyTailed)}
		if m.IntN(6) == 0 {
			job.X.Data.SetFloat(0, m.IntN(job.W.K), math.NaN())
		}
		job.Out = m.contiguous(dtype, 1, columns)
		m.expectMethod(job, tables)
		m.checkGemm(job)
		m.matchReference(func() { m.must(Backend{}.Gemm(threeThreads, job)) },
			func() error { return Backend{}.Gemm(oneThread, job) }, &job.Out)
	})
}

// weighEveryScale multiplies rows of ones with a group that has one weight in each column, whose scales are all that
// there are, and expects those weights. Any that is smaller than least may be flushed.
func (m *maker) weighEveryScale(scaleType, dtype quant.DType, rows int, method method, least float32) {
	const k, columns = tableDepth, 1 << 16
	job := &quant.Gemm{W: m.awq(scaleType, columns, 1, k, m.Float64), Alpha: 1}
	job.W.Scales, job.W.ValueType, job.Out = m.everyHalf(scaleType), dtype, m.contiguous(dtype, rows, columns)
	kept := m.IntN(k)
	for row := range k {
		if row != kept {
			copy(job.W.Data.From(row, 0), job.W.Zeros.Data)
		}
	}
	job.X = quant.Operand{Rows: rows, K: k, Data: m.floats(dtype, rows, k, func() float64 { return 1 })}
	m.expectMethod(job, method)
	m.must(Backend{}.Gemm(threeThreads, job))
	for n := range columns {
		got, want := job.Out.Float(rows-1, n), float32(job.W.Value(n, kept))
		if flushed := got == 0 && max(want, -want) < least; got != want && (finite(got) || finite(want)) && !flushed {
			m.Fatalf("scale %#x: got %g, want %g", n, got, want)
		}
	}
}

func TestTablesOfEveryScale(t *testing.T) {
	eachCaseOn(t, []string{"avx512", "portable"}, 1, func(m *maker) {
		m.weighEveryScale(quant.BF16, quant.BF16, 1, tables, 0)
		m.weighEveryScale(quant.F16, quant.BF16, 1, tables, 0)
		m.weighEveryScale(quant.F16, quant.F16, 1, tables, 0)
	})
}

func TestPairsOfEveryAWQScale(t *testing.T) {
	eachCaseOn(t, pairSets, 1, func(m *maker) {
		m.weighEveryScale(quant.BF16, quant.BF16, 12, paired, 0x1p-126)
		m.weighEveryScale(quant.F16, quant.BF16, 12, paired, 0)
	})
}
