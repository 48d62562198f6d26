//go:build unix

package cpu

import (
	"testing"

	"aiter_go/quant"
)

func TestRoundBlocks(t *testing.T) {
	eachCase(t, 40, func(m *maker) {
		job := quant.RoundBlocks{Format: oneOf(m, quant.MXFP4, quant.NVFP4, quant.AWQ)}
		scaleType := quant.F32
		if job.Block = job.Format.Traits().Block; job.Format == quant.AWQ {
			job.Block, scaleType = oneOf(m, 1, 5, 32, 130), oneOf(m, quant.BF16, quant.F16)
		}
		blocks, n := oneOf(m, 1, 2), oneOf(m, 1, 33, 70)
		if job.Block <= 16 && m.coin() {
			n = 300
		}
		k, value := blocks*job.Block, m.NormFloat64
		if m.IntN(3) == 0 {
			value = m.hostile()
		}
		job.W, job.Importance = m.floats(quant.F32, k, n, value), m.floats(quant.F32, 1, k, m.ExpFloat64)
		if m.coin() {
			job.Feedback = m.floats(quant.F32, k, job.Block, func() float64 { return m.NormFloat64() / 8 })
		}
		if job.Format == quant.NVFP4 {
			job.Global = m.floats(quant.F32, 1, n, func() float64 { return m.ExpFloat64() / 100 })
		}
		job.Levels, job.Scales = m.contiguous(quant.F32, k, n), m.contiguous(scaleType, blocks, n)
		job.Zeros, job.Losses = m.contiguous(quant.F32, blocks, n), m.contiguous(quant.F32, blocks, n)
		m.matchReference(upTo(blocks*n, func(i int) { job.One(i/n, i%n) }),
			func() error { return Backend{}.RoundBlocks(threeThreads, &job) },
			&job.Levels, &job.Scales, &job.Zeros, &job.Losses)
	})
}
