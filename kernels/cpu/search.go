package cpu

import (
	"math"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// trialLanes is the number of blocks, of neighbouring outputs, that the kernel tryGrids takes at once.
const trialLanes = 64

type lanes = [trialLanes]float32

// The rows of tryGrids' argument `grids`. It writes the last.
const (
	gridSteps = iota
	gridLowest
	gridHighest
	gridLosses
	gridRows
)

// RoundBlocks searches for each block's scale, and rounds the block.
func (Backend) RoundBlocks(host backend.Host, job *quant.RoundBlocks) error {
	const run = 4 * trialLanes // outputs of one item
	runs := quant.CeilDiv(job.W.Cols, run)
	return newCall(host).each(job.Losses.Rows*runs, 8*job.Block*min(run, job.W.Cols), func(w *worker, index int) {
		t := w.newTrial(job, index/runs)
		for n, end := index%runs*run, min((index%runs+1)*run, job.W.Cols); n < end; n += trialLanes {
			t.round(n, min(trialLanes, end-n))
		}
	})
}

// A trial rounds the blocks that span the same inputs.
type trial struct {
	*worker
	job                     *quant.RoundBlocks
	block                   int
	weights, errors, levels []lanes
	importance, feedback    []float32
}

func (w *worker) newTrial(job *quant.RoundBlocks, block int) trial {
	size, first := job.Block, block*job.Block
	triangle := 0
	if job.Feedback.Present() {
		triangle = size * (size - 1) / 2
	}
	tiles, factors := view[lanes](w.sums[:]), w.tile[:]
	if len(tiles) < 3*size {
		tiles = make([]lanes, 3*size)
	}
	if len(factors) < size+triangle {
		factors = make([]float32, size+triangle)
	}
	t := trial{w, job, block, tiles[:size], tiles[size:][:size], tiles[2*size:][:size], factors[:size], factors[size:size]}
	for i := range size {
		t.importance[i] = job.Importance.Float(0, first+i)
		for j := 0; j < i && triangle > 0; j++ {
			t.feedback = append(t.feedback, job.Feedback.Float(first+i, j))
		}
	}
	return t
}

// round does count outputs from the first. The other lanes hold leftovers, whose results nobody reads.
func (t *trial) round(first, count int) {
	job := t.job
	var lowBits [trialLanes]uint32
	var highBits [trialLanes]int32
	for i := range t.weights {
		row := t.load(t.weights[i][:], &job.W, t.block*job.Block+i, first, count)
		for lane, bits := range view[uint32](row) {
			lowBits[lane], highBits[lane] = max(lowBits[lane], bits), max(highBits[lane], int32(bits))
		}
	}
	var storage [trialLanes][quant.MaxGrids]quant.Grid
	var grids [trialLanes][]quant.Grid
	for lane := range count {
		var global float32
		if job.Global.Present() {
			global = job.Global.Float(0, first+lane)
		}
		low, high := math.Float32frombits(max(lowBits[lane], signBit)), math.Float32frombits(uint32(highBits[lane]))
		grids[lane] = job.Grids(storage[lane][:0], low, high, global)
	}

	var tried, best [trialLanes]quant.Grid
	var least lanes
	for i := 0; i < len(grids[0]) && t.proceed(4*(job.Block+len(t.feedback))); i++ {
		for lane := range count {
			tried[lane] = grids[lane][i]
		}
		for lane, loss := range t.try(tried[:count]) {
			if i == 0 || loss < least[lane] {
				best[lane], least[lane] = tried[lane], loss
			}
		}
	}
	for lane, loss := range t.try(best[:count]) {
		job.Record(t.block, first+lane, best[lane], loss)
	}
	for i := range t.levels {
		t.store(&job.Levels, t.block*job.Block+i, first, t.levels[i][:count])
	}
}

// try fills t.levels, and returns the losses.
func (t *trial) try(grids []quant.Grid) []float32 {
	rows := view[lanes](t.values[:])[:gridRows]
	for lane, grid := range grids {
		rows[gridSteps][lane] = grid.Step
		rows[gridLowest][lane], rows[gridHighest][lane] = t.job.Span(grid)
	}
	// Adding the rounder, times the power of two in the mask, leaves the distance between levels in the last place.
	mask, rounder := uint32(infinityBits), float32(3<<21)
	if !t.job.Format.Traits().FP4 {
		mask, rounder = 0, 3<<22
	}
	t.tryGrids(view[float32](t.levels), view[float32](t.errors), view[float32](rows), view[float32](t.weights),
		t.importance, t.feedback, mask, rounder)
	return rows[gridLosses][:len(grids)]
}

// tryGrids rounds trialLanes blocks of len(importance) weights, each on its grid. Feedback is empty, or holds the rows
// of the strict lower triangle one after the other.
func tryGrids(levels, errors, grids, weights, importance, feedback []float32, mask uint32, rounder float32) {
	rows := view[lanes](grids)
	for lane := range trialLanes {
		step, factors, loss := rows[gridSteps][lane], feedback, float32(0)
		for i, weight := range importance {
			at := i*trialLanes + lane
			target := weights[at]
			if len(feedback) > 0 {
				for j, factor := range factors[:i] {
					target += float32(factor * errors[j*trialLanes+lane])
				}
				factors = factors[i:]
			}
			steps := target * (1 / step)
			if !(steps < rows[gridHighest][lane]) {
				steps = rows[gridHighest][lane]
			}
			steps = max(steps, rows[gridLowest][lane])
			offset := float32(max(math.Float32frombits(math.Float32bits(steps)&mask), 1) * rounder)
			levels[at] = float32(steps+offset) - offset
			rounded := float32(levels[at] * step)
			errors[at] = weights[at] - rounded
			loss += float32(weight * float32((target-rounded)*(target-rounded)))
		}
		rows[gridLosses][lane] = loss
	}
}
