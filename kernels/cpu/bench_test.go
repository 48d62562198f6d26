//go:build unix

package cpu

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	"aiter_go/quant"
)

// measure reports the best rate in billions a second, which a busy machine disturbs less than the mean.
func measure(b *testing.B, amount int, unit string, run func(host testHost) error) {
	eachSet(b, append(pairSets, baseSets...), func(b *testing.B) {
		best := time.Hour
		for b.Loop() {
			start := time.Now()
			if err := run(testHost{threads: runtime.GOMAXPROCS(0)}); err != nil {
				b.Fatal(err)
			}
			best = min(best, time.Since(start))
		}
		b.ReportMetric(float64(best.Microseconds()), "best-us")
		b.ReportMetric(float64(amount)/float64(best), unit)
	})
}

// repeated is a quick way to a large input.
func (m *maker) repeated(dtype quant.DType, rows, cols int) quant.Matrix {
	matrix, row := m.contiguous(dtype, rows, cols), m.floats(dtype, 1, cols, m.NormFloat64)
	upTo(rows, func(i int) { copy(matrix.From(i, 0), row.Data) })()
	return matrix
}

func BenchmarkGemm(b *testing.B) {
	shapes := [][3]int{{1, 12288, 8192}, {1, 1536, 576}, {4, 4096, 4096}, {16, 4096, 4096}, {256, 3072, 1536}}
	for _, shape := range shapes {
		rows, columns, k := shape[0], shape[1], shape[2]
		for _, p := range products[1:] {
			for _, layout := range []string{"plain", "shuffled"} {
				if layout == "shuffled" && p.w != quant.MXFP4 {
					continue
				}
				b.Run(fmt.Sprintf("%dx%dx%d/%s/%s", rows, columns, k, p.name, layout), func(b *testing.B) {
					m := newMaker(b, 0)
					job := m.gemm(p, rows, 8, k)
					if job.Out = m.contiguous(quant.BF16, rows, columns); p.w == quant.AWQ {
						job.W = m.awq(quant.F16, columns, k/64, 64, m.NormFloat64)
					} else {
						shuffled := layout == "shuffled"
						job.W = m.packed(p.w, columns, k, shuffled, shuffled, m.ordinaryScale(p.w))
					}
					if job.W.ValueType = quant.BF16; p.x == quant.Dense {
						job.X = quant.Operand{Rows: rows, K: k, Data: m.floats(quant.BF16, rows, k, m.NormFloat64)}
					}
					measure(b, 2*rows*columns*k, "GFLOP/s", func(h testHost) error { return Backend{}.Gemm(h, job) })
				})
			}
		}
	}
}

func BenchmarkRows(b *testing.B) {
	const side = 4096
	m := newMaker(b, 0)
	x, out := m.repeated(quant.BF16, side, side), m.contiguous(quant.BF16, side, side)
	mx, nv, awq := m.quantizeJob(x, side), m.nvfp4Job(x, 1), m.awqJob(x, 128)
	nv.FindGlobal = true
	norm := quant.NormQuantize{Quantize: mx, First: quant.Norm{X: x, Weight: m.repeated(quant.BF16, 1, side)}}
	gated := quant.GatedQuantize{Quantize: m.quantizeJob(x, side/2)}
	packed := m.packed(quant.MXFP4, side, side, false, false, m.ordinaryScale(quant.MXFP4))
	fromMX := quant.Dequantize{Source: packed, Out: out}
	fromAWQ := quant.Dequantize{Source: m.awq(quant.BF16, side, side/128, 128, m.NormFloat64), Out: out}
	run := func(name string, run func(host testHost) error) {
		b.Run(name, func(b *testing.B) { measure(b, side*side, "Gelements/s", run) })
	}
	run("Quantize", func(h testHost) error { return Backend{}.Quantize(h, &mx) })
	run("NormQuantize", func(h testHost) error { return Backend{}.NormQuantize(h, &norm) })
	run("GatedQuantize", func(h testHost) error { return Backend{}.GatedQuantize(h, &gated) })
	run("QuantizeNVFP4", func(h testHost) error { return Backend{}.QuantizeNVFP4(h, &nv) })
	run("QuantizeAWQ", func(h testHost) error { return Backend{}.QuantizeAWQ(h, &awq) })
	run("Dequantize", func(h testHost) error { return Backend{}.Dequantize(h, &fromMX) })
	run("DequantizeAWQ", func(h testHost) error { return Backend{}.Dequantize(h, &fromAWQ) })
}
