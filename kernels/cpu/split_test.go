//go:build unix

package cpu

import (
	"math"
	"testing"

	"aiter_go/quant"
)

// eachSplitCase also runs the portable twins of the method split, which their own set is too slow to choose.
func eachSplitCase(t *testing.T, count int, test func(m *maker)) {
	portable.splits = true
	defer func() { portable.splits = false }()
	eachCase(t, count, test)
}

// splitGemm makes a job that takes the method split, with a float32 result.
func (m *maker) splitGemm(format quant.Format, rows, k int, value func() float64) *quant.Gemm {
	const columns = 144
	job, dtype := &quant.Gemm{Alpha: 1}, quant.BF16
	if format == quant.AWQ {
		group := oneOf(m, 32, 64, 96, 128, 384)
		rows, job.W = max(rows, awqSplitRows), m.awq(oneOf(m, quant.BF16, quant.F16), columns, k/group, group, m.heavyTailed)
		job.W.ValueType = quant.BF16
	} else {
		job.W = m.fp4(format, columns, k, true, m.ordinaryScale(format))
		if rows <= digitRows {
			dtype = oneOf(m, quant.BF16, quant.F16)
		}
	}
	job.X = quant.Operand{Rows: rows, K: job.W.K, Data: m.floats(dtype, rows, job.W.K, value)}
	job.Out = m.contiguous(quant.F32, rows, columns)
	m.expectMethod(job, split)
	return job
}

func (m *maker) weightFormat() quant.Format { return oneOf(m, quant.MXFP4, quant.NVFP4, quant.AWQ) }

// withStrays returns ordinary values, of which a share are so small that two digits, or three, cannot hold them.
func (m *maker) withStrays(share float64) func() float64 {
	least := oneOf(m, 14, 30)
	return func() float64 {
		v := (1 + m.Float64()) * oneOf(m, 1.0, -1)
		if m.Float64() < share {
			return math.Ldexp(v, -9-m.IntN(least-9))
		}
		return v
	}
}

// The shares lie on both sides of what a list has room for, so that segments and bands of one product differ.
func TestSplitWithFewAndManyStrays(t *testing.T) {
	eachSplitCase(t, 36, func(m *maker) {
		rows, share := oneOf(m, 1, 1, 2, 3, 11, bandRows+1), oneOf(m, 0, 0.02, 1.05/valuesPerStray, 0.2)
		m.checkGemm(m.splitGemm(m.weightFormat(), rows, oneOf(m, 768, segment+128), m.withStrays(share)))
	})
}

// A lost stray would hide within the error bound, unless its weight is the only one of a column that counts.
func TestSplitLosesNoStray(t *testing.T) {
	eachSplitCase(t, 18, func(m *maker) {
		job := m.splitGemm(m.weightFormat(), oneOf(m, 1, 2, 7, bandRows+2), segment+128, m.withStrays(0))
		w, chosen := &job.W, make([]bool, job.W.K)
		for k := range chosen {
			chosen[k] = m.IntN(4*valuesPerStray) == 0
			for row := 0; row < job.X.Rows && chosen[k]; row++ {
				job.X.Data.SetFloat(row, k, math.Ldexp(m.NormFloat64(), -oneOf(m, 12, 16, 24)))
			}
			for n := 0; n < w.Rows && !chosen[k]; n++ {
				clearWeight(w, n, k)
			}
		}
		m.checkGemm(job)
	})
}

func clearWeight(w *quant.Operand, n, k int) {
	switch {
	case w.Format == quant.AWQ:
		copy(w.Data.From(k, n/quant.AWQColumns)[:4], w.Zeros.From(k/w.Group, n/quant.AWQColumns))
	case w.Shuffled:
		at := quant.ShuffledWeightIndex(n, k/2, w.K/2)
		w.Data.From(at/w.Data.Cols, at%w.Data.Cols)[0] &= 0xF0 >> (k % 2 * 4)
	default:
		w.Data.From(n, k/2)[0] &= 0xF0 >> (k % 2 * 4)
	}
}

// Values that no unit can hold are strays too: the largest mantissa, huge and tiny ones, and those that are no number.
func TestSplitOfExtremeValues(t *testing.T) {
	eachSplitCase(t, 24, func(m *maker) {
		extreme := oneOf(m, 255.0/128, -255.0/128, 60000, 0x1p70, 0x1p-70, 0x1p-100, math.Inf(1), math.NaN())
		job := m.splitGemm(m.weightFormat(), oneOf(m, 1, 2, 9), 768, func() float64 { return float64(m.IntN(3) - 1) })
		job.X.Data.SetFloat(m.IntN(job.X.Rows), m.IntN(job.X.K), extreme)
		m.checkGemm(job)
	})
}

// The largest steps, mantissas and whole numbers must not overflow a block's sum.
func TestSplitOfLargestAWQ(t *testing.T) {
	eachSplitCase(t, 2, func(m *maker) {
		job := m.splitGemm(quant.AWQ, 1, 768, func() float64 { return 254.0 / 128 })
		job.W.Scales = m.floats(quant.F16, job.W.Scales.Rows, job.W.Rows, func() float64 { return oneOf(m, 2047.0, -2047) })
		clear(job.W.Data.Data)
		for i := range job.W.Zeros.Data {
			job.W.Zeros.Data[i] = 0xFF
		}
		m.checkGemm(job)
	})
}

// As TestAWQGemmEveryScale, for weights that become integers.
func TestSplitOfEveryAWQScale(t *testing.T) {
	eachSplitCase(t, 1, func(m *maker) {
		m.weighEveryScale(quant.BF16, quant.BF16, awqSplitRows, split, 0)
		m.weighEveryScale(quant.F16, quant.BF16, awqSplitRows, split, 0)
	})
}

func TestSplitOfALastTileWithOneRow(t *testing.T) {
	eachSplitCase(t, 3, func(m *maker) {
		m.checkGemm(m.splitGemm(m.weightFormat(), tileRows*4+1, 512, m.withStrays(0.01)))
	})
}

// Rows have few strays or too many, so that digits, int16Blocks and floats take turns. Some products underflow.
func TestSplitIsBatchInvariant(t *testing.T) {
	eachSplitCase(t, 12, func(m *maker) {
		format, k := oneOf(m, quant.MXFP4, quant.NVFP4), oneOf(m, 768, 2*segment+160)
		job := m.splitGemm(format, 2*bandRows+3, k, m.NormFloat64)
		extreme := format == quant.MXFP4 && m.IntN(2) == 0
		if extreme {
			least := oneOf(m, 0, 240)
			job.W = m.fp4(format, job.W.Rows, k, true, func() byte { return byte(least + m.IntN(14)) })
		}
		for row := range job.X.Rows {
			value, exponent := m.withStrays(oneOf(m, 0, 0.02, 0.06, 1.0/valuesPerInvariantStray, 0.3)), oneOf(m, 0, 0, -12)
			for i := range k {
				job.X.Data.SetFloat(row, i, math.Ldexp(value(), exponent))
			}
		}
		if m.checkInvariance(job); !extreme {
			m.checkResult(job, job.Bias)
		}
	})
}
