package cpu

import (
	"sync"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

const (
	// tileRows and tileColumns are the shape of the part of Out that a thread sums at once.
	// A segment of that many rows of X stays in the L2 cache while the panels of W pass.
	tileRows, tileColumns = 96, 128
	// cachedBytes is how much of X we expect to stay there.
	cachedBytes = 256 << 10
)

// A method is a way to sum a tile. It follows from the shapes and types alone, since it decides the rounding.
type method int

const (
	exact       method = iota // in float64, one column at a time
	intDirect                 // FP4 by FP4, each block's sum an exact integer
	floatDirect               // FP4 weights decoded in registers
	floatTiled                // FP4 weights decoded into the L1 cache, for many rows of X
	awqDirect
	awqTiled
)

func chooseMethod(job *quant.Gemm, floats bool) method {
	// The error that is allowed shrinks with K faster than that of a float32 sum does. Short sums therefore need more
	// precision, and middling ones, where no 16-bit rounding hides the error, floatDirect's short chains.
	switch k := job.W.K; {
	case k < quant.NVBlock || floats && k < 64:
		return exact
	case !floats:
		return intDirect
	case job.W.Format == quant.AWQ && job.X.Rows == 1:
		return awqDirect
	case job.W.Format == quant.AWQ:
		return awqTiled
	case job.X.Rows <= 4 || k < 512 && job.Out.DType == quant.F32:
		return floatDirect
	default:
		return floatTiled
	}
}

// A tile is rows m.. and columns n.. of one product. Its sums lie in w.sums, and x starts at its first row.
type tile struct {
	*quant.Gemm
	method              method
	x                   activations
	m, n, rows, columns int
	sumStride           int
}

// nanos estimates the time that so many k take. Decoding a weight costs about as much as using it once.
func (t *tile) nanos(set *instructionSet, depth int) int {
	macs := (t.rows + 1) * t.columns * depth
	switch t.method {
	case exact:
		return 10 * macs
	case intDirect:
		return macs / (2 * set.macsPerNano)
	default:
		return macs / set.macsPerNano
	}
}

// smallScratch serves the activations of small calls, for which Host.Scratch would be a large part of the time.
var smallScratch = sync.Pool{New: func() any { return new([cachedBytes]byte) }}

// Gemm multiplies. Threads share out the tiles of Out and never split K, so their number cannot change a bit.
func (Backend) Gemm(host backend.Host, job *quant.Gemm) (err error) {
	c, batches := newCall(host), max(job.Batches, 1)
	rows, columns, depth := job.X.Rows, job.W.Rows, job.W.K
	x := c.newActivations(job)
	if size := batches * rows * x.stride; size <= cachedBytes {
		small := smallScratch.Get().(*[cachedBytes]byte)
		defer smallScratch.Put(small)
		x.data = small[:size]
	} else if x.data, err = host.Scratch(size); err != nil {
		return err
	}
	err = c.eachSegment(batches*rows, depth, 2*segmentNanos, func(w *worker, row, first, count int) {
		one := job.Batch(row / rows)
		w.prepare(x.row(row)[x.offset(first):], x.block, &one, row%rows, first, count)
	})
	if err != nil {
		return err
	}

	full := c.fullTile(job, x)
	down, across := quant.CeilDiv(rows, full.rows), quant.CeilDiv(columns, full.columns)
	return c.each(batches*down*across, 200+full.nanos(c.instructionSet, depth), func(w *worker, index int) {
		t, batch := full, index/across/down
		one := job.Batch(batch)
		t.Gemm, t.m, t.n = &one, index/across%down*full.rows, index%across*full.columns
		t.rows, t.columns = min(t.rows, rows-t.m), min(t.columns, columns-t.n)
		t.x.data = x.data[(batch*rows+t.m)*x.stride:]
		w.compute(&t)
	})
}

// fullTile returns the method and the shape of the tiles that do not touch an edge.
func (c *call) fullTile(job *quant.Gemm, x activations) tile {
	t := tile{method: chooseMethod(job, x.block == 0), x: x, columns: tileColumns}
	// Equal heights avoid a last tile that decodes all its weights for a few rows. Every kernel's height divides 24.
	t.rows = min(job.X.Rows, quant.RoundUp(quant.CeilDiv(job.X.Rows, quant.CeilDiv(job.X.Rows, tileRows)), 24))
	switch {
	case t.method == awqDirect: // a row of the weights runs along N, and memory is best read in long runs
		t.columns = min(quant.RoundUp(quant.CeilDiv(job.W.Rows, max(c.host.Threads(), 1)), tileColumns), segment)
	case t.method != awqTiled && t.rows*x.stride <= cachedBytes:
		t.columns = tileColumns / 2
	}
	t.sumStride = t.columns + vectorFloats
	return t
}

func (w *worker) compute(t *tile) {
	if t.method == exact {
		w.computeExactly(t)
		return
	}
	clear(w.sums[:t.rows*t.sumStride])
	if t.W.Format == quant.AWQ {
		w.multiplyAWQ(t)
	} else {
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
