package cpu

import (
	"sync"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// A tile is rows m.. and columns n.. of one product. Its sums lie in w.sums, and x starts at its first row.
type tile struct {
	*quant.Gemm
	plan
	m, n int
}

// smallScratch serves the activations of small calls, for which Host.Scratch would be a large part of the time.
var smallScratch = sync.Pool{New: func() any { return new([cachedBytes]byte) }}

// Gemm multiplies. Threads share out the tiles of Out and never split K, so their number cannot change a bit.
func (Backend) Gemm(host backend.Host, job *quant.Gemm) (err error) {
	c, batches := newCall(host), max(job.Batches, 1)
	rows, columns, depth := job.X.Rows, job.W.Rows, job.W.K
	p := c.newPlan(job)
	xBytes := batches * rows * p.x.stride
	if size := xBytes + maxDigits*p.digits.rows*p.digits.stride + batches*4*p.streamed.plane; size <= cachedBytes {
		small := smallScratch.Get().(*[cachedBytes]byte)
		defer smallScratch.Put(small)
		p.x.data = small[:size]
	} else if p.x.data, err = host.Scratch(size); err != nil {
		return err
	}
	p.digits.data, p.streamed.data = p.x.data[xBytes:], p.x.data[xBytes:] // no method uses both
	err = c.eachSegment(batches*rows, depth, p.prepareNanos(), func(w *worker, row, first, count int) {
		w.prepare(p, row, first, count)
	})
	if err != nil {
		return err
	}

	down, across := quant.CeilDiv(rows, p.rows), quant.CeilDiv(columns, p.columns)
	return c.each(batches*down*across, 200+p.nanos(depth), func(w *worker, index int) {
		batch := index / across / down
		one := job.Batch(batch)
		t := tile{Gemm: &one, plan: *p, m: index / across % down * p.rows, n: index % across * p.columns}
		t.rows, t.columns = min(p.rows, rows-t.m), min(p.columns, columns-t.n)
		t.x.data = p.x.data[(batch*rows+t.m)*p.x.stride:]
		t.streamed.data = p.streamed.row(batch)
		w.compute(&t)
	})
}

func (w *worker) compute(t *tile) {
	clear(w.sums[:max(t.rows, maxDigits*t.digits.rows)*t.sumStride])
	switch t.method {
	case exact:
		w.computeExactly(t)
		return
	case awqDirect, awqTiled:
		w.multiplyAWQ(t)
	case intStreamed:
		w.stream(t)
	case splitDirect:
		w.multiplyFP4(t)
		w.addDigits(t)
	default:
		w.multiplyFP4(t)
	}
	w.repair(t)
	if w.proceed(0) {
		w.finish(t)
	}
}

// finish scales the sums, adds the bias and stores the result.
func (w *worker) finish(t *tile) {
	global := globalScale(&t.Global)
	for m := range t.rows {
		sums := w.sums[m*t.sumStride:]
		if t.Bias.Present() {
			w.load(w.values[:], &t.Bias, t.m+m, t.n, t.columns)
			w.combine(sums, w.values[:], global, t.Alpha, t.Beta, quant.RoundUp(t.columns, vectorFloats))
		} else if global != 1 || t.Alpha != 1 {
			w.combine(sums, allZeros[:], global, t.Alpha, 0, quant.RoundUp(t.columns, vectorFloats))
		}
		w.store(&t.Out, t.m+m, t.n, sums[:t.columns])
	}
}
