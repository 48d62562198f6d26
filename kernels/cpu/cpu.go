// Package cpu runs the operators on the processor, with threads and vector instructions.
//
// An operator is a short Go loop that passes a few kilobytes at a time through kernels. Each kernel exists for every
// instruction set: portable.go has the plain ones, and _asm generates the others. Whatever is ragged or oddly strided
// is first copied into a regular buffer, so that the kernels know only one case.
package cpu

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Backend is the CPU back end. The number of threads never changes a bit of a result.
type Backend struct{}

var _ backend.Backend = Backend{}

// Copy moves runs of bytes.
func (Backend) Copy(host backend.Host, job *quant.Copy) error {
	const batch, longRun = 256, 1 << 20
	if job.RunBytes > longRun {
		return newCall(host).each(job.Runs(), job.RunBytes/8, func(_ *worker, run int) { job.Move(run) })
	}
	inner, outer := quant.Axis{Count: 1}, job.Axes
	if last := len(outer) - 1; last >= 0 {
		inner, outer = outer[last], outer[:last]
	}
	batches := quant.CeilDiv(inner.Count, batch)
	nanos := min(inner.Count, batch) * (4 + job.RunBytes/8)
	return newCall(host).each(job.Runs()/inner.Count*batches, nanos, func(_ *worker, index int) {
		first, rest := index%batches*batch, index/batches
		dst, src := first*inner.DstStrideBytes, first*inner.SrcStrideBytes
		for i := len(outer) - 1; i >= 0; i-- {
			dst += rest % outer[i].Count * outer[i].DstStrideBytes
			src += rest % outer[i].Count * outer[i].SrcStrideBytes
			rest /= outer[i].Count
		}
		for i := range min(batch, inner.Count-first) {
			copy(job.Dst[dst+i*inner.DstStrideBytes:][:job.RunBytes], job.Src[src+i*inner.SrcStrideBytes:])
		}
	})
}

// ShuffleScales runs the reference: scales are few.
func (Backend) ShuffleScales(host backend.Host, job *quant.ShuffleScales) error {
	return newCall(host).each(1, 1, func(*worker, int) { job.Run() })
}
