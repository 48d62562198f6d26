package cpu

import (
	"sync"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// A tile is a part of one product, from row m of X on. Its x starts at that row.
type tile struct {
	plan
	m int
	// n is the row of the weights that gives the first column of w.sums.
	n int
	// In a grouped product, slots says which slot each of the tile's rows serves.
	grouped *quant.GroupedGemm
	slots   []int32
}

// smallScratch serves the activations of small calls, for which Host.Scratch would be a large part of the time.
var smallScratch = sync.Pool{New: func() any { return new([cachedBytes]byte) }}

func (c *call) withScratch(bytes int, use func(scratch []byte) error) error {
	if bytes <= cachedBytes {
		small := smallScratch.Get().(*[cachedBytes]byte)
		defer smallScratch.Put(small)
		return use(small[:bytes])
	}
	scratch, err := c.host.Scratch(bytes)
	if err != nil {
		return err
	}
	return use(scratch)
}

// Gemm multiplies. Threads share out the tiles of Out and never split K, so their number cannot change a bit.
func (Backend) Gemm(host backend.Host, job *quant.Gemm) error {
	c, batches := newCall(host), max(job.Batches, 1)
	p := c.newPlan(job, &job.W, 0)
	return c.withScratch(batches*p.scratchBytes(), func(scratch []byte) error {
		product := func(batch int) tile {
			t := tile{plan: *p}
			if batch > 0 {
				one := job.Batch(batch)
				t.job, t.weights = &one, &one.W
			}
			t.place(scratch[batch*p.scratchBytes():])
			return t
		}
		units, tiles := p.preparedUnits(), p.tiles()
		err := c.eachSegment(batches*units, job.W.K, p.prepareNanos(), func(w *worker, index, first, count int) {
			t := product(index / units)
			w.prepare(&t, index%units, first, count)
		})
		if err != nil {
			return err
		}
		return c.each(batches*tiles, p.tileNanos(), func(w *worker, index int) {
			t := product(index / tiles)
			w.compute(&t, index%tiles)
		})
	})
}

// compute makes t, which so far is a whole plan, into one of its tiles, and writes that part of Out.
func (w *worker) compute(t *tile, index int) {
	across := quant.CeilDiv(t.passRows(), t.columns)
	first := index % across * t.columns
	count := min(t.columns, t.passRows()-first)
	t.m = index / across * t.rows
	t.rows, t.x.data = min(t.rows, t.job.X.Rows-t.m), t.x.data[t.m*t.x.stride:]
	t.pairs.data = t.pairs.data[t.m*t.pairs.stride:]

	column, width := first, count
	if t.job.Gate.Paired() && !t.twoPasses() {
		column, width = first/2, count/2
	}
	if t.method == exact {
		w.computeExactly(t, column, column+width)
		return
	}
	sums := w.sum(t, first, count)
	if t.twoPasses() {
		for m := range t.rows {
			copy(w.gates[m*count:][:count], sums[m*t.sumStride:])
		}
		sums = w.sum(t, t.passRows()+first, count)
	}
	for m := 0; m < t.rows && w.proceed(0); m++ {
		values := sums[m*t.sumStride:][:count]
		if t.twoPasses() {
			w.activate(&t.job.Gate, values, w.gates[m*count:], values)
		} else {
			w.activateInPlace(&t.job.Gate, values)
		}
		w.store(&t.job.Out, t.outRow(m), column, values[:width])
	}
}

// sum returns the scaled and biased products of the tile's rows with count rows of W, t.sumStride apart.
func (w *worker) sum(t *tile, first, count int) []float32 {
	lead := (t.origin + first) % rowUnit(t.weights)
	t.n, t.columns = t.origin+first-lead, lead+count
	clear(w.sums[:t.rows*t.sumStride])
	if t.method == paired {
		w.multiplyPaired(t)
	} else {
		w.multiply(t)
	}
	w.repair(t)
	for done := 0; done < count; done += segment {
		w.scale(t, w.sums[lead+done:], first+done, min(segment, count-done))
	}
	return w.sums[lead:]
}

func (w *worker) multiply(t *tile) {
	if t.weights.Format.Traits().Transposed {
		w.multiplyAWQ(t)
	} else {
		w.multiplyFP4(t)
	}
}
