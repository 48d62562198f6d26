//go:build unix

package cpu

import (
	"math"
	"testing"

	"aiter_go/quant"
)

var threeThreads = testHost{threads: 3}

// quantizeJob makes the outputs for one of the three layouts of scales.
func (m *maker) quantizeJob(x quant.Matrix, k int) quant.Quantize {
	job := quant.Quantize{X: x, Codes: m.contiguous(quant.U8, x.Rows, k/2), Rounding: quant.Rounding(m.IntN(4))}
	rows, blocks := x.Rows, quant.CeilDiv(k, quant.MXBlock)
	if m.coin() {
		rows, blocks = quant.RoundUp(rows, quant.ScalePadRows), quant.RoundUp(blocks, quant.ScaleTileCols)
		job.ScalesShuffled = m.coin()
	}
	job.Scales = m.contiguous(quant.U8, rows, blocks)
	clear(job.Scales.Data)
	return job
}

func (m *maker) rowShape() (rows, k int) {
	return oneOf(m, 1, 5, 34), oneOf(m, 2, 30, 32, 48, 192, 1024, 1026, 2400)
}

func TestQuantize(t *testing.T) {
	eachCase(t, 100, func(m *maker) {
		rows, k := m.rowShape()
		job := m.quantizeJob(m.floats(m.floatType(), rows, k, m.hostile()), k)
		if m.IntN(6) == 0 {
			job.Scales, job.ScalesShuffled = quant.Matrix{}, false
		}
		m.matchReference(upTo(rows, job.Row), func() error { return Backend{}.Quantize(threeThreads, &job) },
			&job.Codes, &job.Scales)
	})
}

// everyHalf returns all 65,536 values of a 16-bit type, in order, once in each of two rows.
func (m *maker) everyHalf(dtype quant.DType) quant.Matrix {
	matrix := m.contiguous(dtype, 2, 1<<16)
	for i := range 2 << 16 {
		view[uint16](matrix.Data)[i] = uint16(i)
	}
	return matrix
}

func TestQuantizeEveryHalf(t *testing.T) {
	eachCase(t, 8, func(m *maker) {
		job := m.quantizeJob(m.everyHalf(oneOf(m, quant.BF16, quant.F16)), 1<<16)
		if m.odd && job.X.DType == quant.BF16 { // the sign of a float16 NaN is not defined
			job.Scales, job.ScalesShuffled = quant.Matrix{}, false
		}
		m.matchReference(upTo(2, job.Row), func() error { return Backend{}.Quantize(oneThread, &job) },
			&job.Codes, &job.Scales)
	})
}

func TestQuantizeBesideTies(t *testing.T) {
	eachCase(t, 1, func(m *maker) {
		x := m.floats(quant.F32, 7, 32, func() float64 { return 6 })
		for row, tie := range []float32{0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5} {
			for col, v := range []float32{math.Nextafter32(tie, 0), tie, math.Nextafter32(tie, 6)} {
				x.SetFloat(row, col, float64(v))
				x.SetFloat(row, 20+col, float64(-v))
			}
		}
		job := m.quantizeJob(x, 32)
		job.Rounding = quant.Even
		m.matchReference(upTo(7, job.Row), func() error { return Backend{}.Quantize(oneThread, &job) }, &job.Codes)
	})
}

func (m *maker) norm(dtype quant.DType, rows, k int) quant.Norm {
	value := oneOf(m, m.NormFloat64, m.NormFloat64, m.hostile())
	norm := quant.Norm{X: m.floats(dtype, rows, k, value), Epsilon: oneOf[float32](m, 0, 1e-6)}
	norm.Weight = m.floats(m.floatType(), 1, k, m.NormFloat64)
	if m.coin() {
		norm.Residual, norm.Sum = m.floats(dtype, rows, k, value), m.contiguous(dtype, rows, k)
	}
	if m.coin() {
		norm.Out = m.contiguous(dtype, rows, k)
	}
	return norm
}

func TestNormQuantize(t *testing.T) {
	eachCase(t, 30, func(m *maker) {
		rows, k := m.rowShape()
		job := quant.NormQuantize{First: m.norm(m.floatType(), rows, k)}
		job.Quantize = m.quantizeJob(job.First.X, k)
		if m.coin() {
			job.Second = m.norm(m.floatType(), rows, 70)
		}
		m.matchReference(upTo(rows, job.Row), func() error { return Backend{}.NormQuantize(threeThreads, &job) },
			&job.Codes, &job.Scales, &job.First.Out, &job.First.Sum, &job.Second.Out, &job.Second.Sum)
	})
}

func TestGatedQuantize(t *testing.T) {
	eachCase(t, 30, func(m *maker) {
		rows, k := m.rowShape()
		x := m.floats(m.floatType(), rows, 2*k, oneOf(m, m.NormFloat64, m.hostile()))
		job := quant.GatedQuantize{Quantize: m.quantizeJob(x, k), Activation: quant.SiLU + quant.Activation(m.IntN(3))}
		m.matchReference(upTo(rows, job.Row), func() error { return Backend{}.GatedQuantize(threeThreads, &job) },
			&job.Codes, &job.Scales)
	})
}

func (m *maker) nvfp4Job(x quant.Matrix, global float64) quant.QuantizeNVFP4 {
	return quant.QuantizeNVFP4{
		X: x, Global: m.scalar(global),
		Codes: m.contiguous(quant.U8, x.Rows, x.Cols/2), Scales: m.contiguous(quant.U8, x.Rows, x.Cols/quant.NVBlock),
	}
}

func TestQuantizeNVFP4(t *testing.T) {
	eachCase(t, 80, func(m *maker) {
		rows, k := oneOf(m, 0, 1, 9, 9), oneOf(m, 16, 48, 1040, 2048)
		x := m.floats(m.floatType(), rows, k, oneOf(m, m.NormFloat64, m.hostile()))
		job := m.nvfp4Job(x, oneOf(m, 1, 0.0013, 0.0013, 0, -1, 1e-42, 1e38, math.NaN()))
		outputs := []*quant.Matrix{&job.Codes, &job.Scales}
		if job.FindGlobal = m.coin(); job.FindGlobal {
			var largest float32
			upTo(x.Rows, func(row int) { largest = max(largest, job.Largest(row)) })()
			job.Global.SetFloat(0, 0, float64(quant.GlobalScale(largest)))
			outputs = append(outputs, &job.Global)
		}
		m.matchReference(upTo(x.Rows, job.Row), func() error { return Backend{}.QuantizeNVFP4(threeThreads, &job) },
			outputs...)
	})
}

func (m *maker) awqJob(w quant.Matrix, group int) quant.QuantizeAWQ {
	groups, words := w.Cols/group, w.Rows/quant.AWQColumns
	return quant.QuantizeAWQ{
		W: w, Group: group,
		Codes: m.contiguous(quant.I32, w.Cols, words), Zeros: m.contiguous(quant.I32, groups, words),
		Scales: m.contiguous(oneOf(m, quant.BF16, quant.F16), groups, w.Rows),
	}
}

func TestQuantizeAWQ(t *testing.T) {
	eachCase(t, 50, func(m *maker) {
		rows, group := oneOf(m, 8, 24, 136), oneOf(m, 1, 7, 32, 128, 1100)
		job := m.awqJob(m.floats(m.floatType(), rows, 3*group, oneOf(m, m.NormFloat64, m.hostile())), group)
		m.matchReference(upTo(job.Codes.Cols, job.Column),
			func() error { return Backend{}.QuantizeAWQ(threeThreads, &job) },
			&job.Codes, &job.Scales, &job.Zeros)
	})
}

func (m *maker) checkDequantize(job quant.Dequantize) {
	m.Helper()
	m.matchReference(upTo(job.Out.Rows, job.Row), func() error { return Backend{}.Dequantize(threeThreads, &job) },
		&job.Out)
}

func TestDequantizeFP4(t *testing.T) {
	eachCase(t, 80, func(m *maker) {
		rows, k := m.rowShape()
		rows = oneOf(m, rows, 16)
		var job quant.Dequantize
		if m.coin() {
			k = quant.RoundUp(k, quant.NVBlock)
			job.Source = m.fp4(quant.NVFP4, rows, k, true, m.anyByte)
			job.Global = oneOf(m, quant.Matrix{}, m.scalar(0.37), m.scalar(1e-40))
		} else if job.Source = m.fp4(quant.MXFP4, rows, k, true, m.anyByte); m.IntN(5) == 0 {
			job.Source.Scales = quant.Matrix{}
		}
		job.Out = m.contiguous(m.floatType(), rows, k)
		m.checkDequantize(job)
	})
}

func TestDequantizeScalesOnly(t *testing.T) {
	eachCase(t, 2, func(m *maker) {
		source := quant.Operand{Format: quant.MXFP4, Rows: 3, K: 1500, Scales: m.randomBytes(quant.U8, 3, 1500)}
		m.checkDequantize(quant.Dequantize{Source: source, Out: m.contiguous(quant.F32, 3, 1500)})
	})
}

func TestDequantizeAWQ(t *testing.T) {
	eachCase(t, 30, func(m *maker) {
		dtype := oneOf(m, quant.BF16, quant.F16)
		source := m.awq(dtype, oneOf(m, 8, 32, 72, 1064), oneOf(m, 1, 3), oneOf(m, 1, 5, 32, 70), m.hostile())
		out := m.contiguous(oneOf(m, dtype, dtype, quant.F32), source.K, source.Rows)
		m.checkDequantize(quant.Dequantize{Source: source, Out: out})
	})
}

func TestDequantizeAWQEveryScale(t *testing.T) {
	eachCase(t, 1, func(m *maker) {
		for _, dtype := range []quant.DType{quant.BF16, quant.F16} {
			source := m.awq(dtype, 1<<16, 2, 4, m.Float64)
			source.Scales = m.everyHalf(dtype)
			m.checkDequantize(quant.Dequantize{Source: source, Out: m.contiguous(dtype, source.K, source.Rows)})
		}
	})
}

func TestCopy(t *testing.T) {
	for seed := range 40 {
		m := newMaker(t, seed)
		job := quant.Copy{RunBytes: oneOf(m, 1, 2, 16)}
		size := job.RunBytes
		for range m.IntN(4) {
			axis := quant.Axis{Count: oneOf(m, 1, 3, 7), DstStrideBytes: size, SrcStrideBytes: m.IntN(100)}
			if len(job.Axes) == 0 {
				axis.Count = oneOf(m, 5, 600)
			}
			job.Axes, size = append([]quant.Axis{axis}, job.Axes...), size*axis.Count
		}
		out := m.contiguous(quant.U8, 1, size)
		job.Dst, job.Src = out.Data, m.randomBytes(quant.U8, 1, 70000).Data
		m.matchReference(upTo(job.Runs(), job.Move), func() error { return Backend{}.Copy(threeThreads, &job) }, &out)
	}
}
