// Package cpu runs the operators on the processor, with threads and vector instructions.
package cpu

import (
	"fmt"
	"slices"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Backend is the CPU back end.
type Backend struct{}

var _ backend.Backend = Backend{}

// referenceNanos is about what one element costs in the references of package quant.
const referenceNanos = 20

// InstructionSets lists the instruction sets that this machine has, best first. The last is "portable".
func InstructionSets() []string { return []string{"portable"} }

// Force makes later calls use one of InstructionSets. The empty name goes back to the best.
func Force(name string) error {
	if name != "" && !slices.Contains(InstructionSets(), name) {
		return fmt.Errorf("instruction set %q: this machine has %q", name, InstructionSets())
	}
	return nil
}

func (Backend) Copy(host backend.Host, job *quant.Copy) error {
	return newCall(host).each(job.Runs(), referenceNanos+job.RunBytes/8, job.Move)
}

func (Backend) ShuffleScales(host backend.Host, job *quant.ShuffleScales) error {
	return newCall(host).each(1, 1, func(int) { job.Run() })
}

func (Backend) Quantize(host backend.Host, job *quant.Quantize) error {
	clear(job.Scales.Data)
	return newCall(host).each(job.Codes.Rows, 2*job.Codes.Cols*referenceNanos, job.Row)
}

func (Backend) NormQuantize(host backend.Host, job *quant.NormQuantize) error {
	clear(job.Scales.Data)
	return newCall(host).each(job.Codes.Rows, 2*job.Codes.Cols*referenceNanos, job.Row)
}

func (Backend) GatedQuantize(host backend.Host, job *quant.GatedQuantize) error {
	clear(job.Scales.Data)
	return newCall(host).each(job.Codes.Rows, 2*job.Codes.Cols*referenceNanos, job.Row)
}

func (Backend) QuantizeNVFP4(host backend.Host, job *quant.QuantizeNVFP4) error {
	c := newCall(host)
	if job.FindGlobal {
		largest := make([]float32, job.X.Rows+1)
		if err := c.each(job.X.Rows, job.X.Cols*referenceNanos, func(row int) { largest[row] = job.Largest(row) }); err != nil {
			return err
		}
		job.Global.SetFloat(0, 0, float64(quant.GlobalScale(slices.Max(largest))))
	}
	return c.each(job.X.Rows, job.X.Cols*referenceNanos, job.Row)
}

func (Backend) QuantizeAWQ(host backend.Host, job *quant.QuantizeAWQ) error {
	return newCall(host).each(job.Codes.Cols, 8*job.W.Cols*referenceNanos, job.Column)
}

func (Backend) Dequantize(host backend.Host, job *quant.Dequantize) error {
	return newCall(host).each(job.Out.Rows, job.Out.Cols*referenceNanos, job.Row)
}

func (b Backend) Gemm(host backend.Host, job *quant.Gemm) error {
	c := newCall(host)
	for index := range max(job.Batches, 1) {
		g := job.Batch(index)
		if g.QuantizeX && g.W.K > 0 {
			quantize, packed := g.Quantized(make([]byte, g.QuantizedBytes()))
			if err := b.Quantize(host, &quantize); err != nil {
				return err
			}
			g = packed
		}
		k := g.W.K
		x := make([]float64, g.X.Rows*k)
		c.each(g.X.Rows, k*referenceNanos, func(m int) {
			for i := range k {
				x[m*k+i] = g.X.Value(m, i)
			}
		})
		c.each(g.W.Rows, k*(referenceNanos+g.X.Rows), func(n int) {
			w := make([]float64, k)
			for i := range w {
				w[i] = g.W.Value(n, i)
			}
			for m := range g.X.Rows {
				var sum float64
				for i, v := range x[m*k:][:k] {
					sum += v * w[i]
				}
				g.Finish(m, n, sum)
			}
		})
	}
	return c.err()
}
