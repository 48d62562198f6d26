package cpu

import (
	"math"

	"aiter_go/quant"
)

const (
	// awqDepth is the number of k that are decoded to floats at once, which for a chunk fills the L1 cache.
	awqDepth = 64
	// tableDepth is the number of k for which the method tables makes its tables anew.
	tableDepth = 128
	// panelFloats is the distance between the four decoded panels of a chunk.
	panelFloats = (awqDepth + 1) * maxPanel
	// maxChunk is the most columns that a vector of words holds.
	maxChunk = maxPanel / 2 * quant.AWQColumns
	// maxStrip is the most columns of a tile. A row of the weights runs along N, and memory is best read in long runs.
	maxStrip = 4096
	// awqAhead is how many rows ahead the kernels prefetch, at least.
	awqAhead = 32
)

// awqInPlace reports whether a kernel can read rows of an I32 matrix from a column of the weights on, which it does up
// to the next multiple of unit columns.
func awqInPlace(m *quant.Matrix, row, rows, first, columns, unit int) bool {
	return m.RowsAreContiguous() && len(m.From(row+rows-1, first/quant.AWQColumns)) >= quant.RoundUp(columns, unit)/2
}

// awqWords returns those rows, in place or copied to staged, and the distance between them.
func awqWords(staged []byte, m *quant.Matrix, row, rows, first, columns, unit int) (words []byte, stride int) {
	if awqInPlace(m, row, rows, first, columns, unit) {
		return m.From(row, first/quant.AWQColumns), 4 * m.RowStride
	}
	first, padded := first/quant.AWQColumns, quant.RoundUp(columns, unit)/2
	for r := range rows {
		dst := staged[r*padded:][:4*quant.CeilDiv(columns, quant.AWQColumns)]
		if m.RowsAreContiguous() {
			copy(dst, m.From(row+r, first))
			continue
		}
		for i := range len(dst) / 4 {
			view[uint32](dst)[i] = m.Word(row+r, first+i)
		}
	}
	return staged, padded
}

// An awqRun is some rows of one group, for a tile's columns from column on.
type awqRun struct {
	k, depth, column, chunks int
	codes, zeros             []byte
	stride                   int
}

// multiplyAWQ sets w.sums, which is zero, to the tile's products.
//
// The kernels take the columns in chunks, a vector of words each, and turn a chunk into eight vectors, of which the
// c-th holds column c of every word. Scales are woven into that order, and the sums out of it. Those that
// look weights up keep the order of the columns.
func (w *worker) multiplyAWQ(t *tile) {
	o, chunk, step := t.weights, w.lanes()*quant.AWQColumns, awqDepth
	switch {
	case t.method == paired:
		step = awqPairedDepth
	case t.method == integer && t.rows == 1:
		step = quant.MXBlock
	case t.method == integer:
		step = 2 * awqDepth
	case t.method == split:
		step = t.split.step
	case t.method == tables:
		step = tableDepth
	case t.rows == 1 && t.run == shortRun:
		step = shortRun
	}
	nanos := t.nanos(step)
	for start := 0; start < o.K; start += o.Group {
		zeros, _ := awqWords(w.gatheredScales[:], &o.Zeros, start/o.Group, 1, t.n, t.columns, chunk)
		w.loadGroup(t, start/o.Group, zeros)
		for k, end := start, min(start+o.Group, o.K); k < end; k += step {
			if !w.proceed(nanos) {
				return
			}
			run, width := awqRun{k: k, depth: min(step, end-k)}, t.columns
			if !awqInPlace(&o.Data, k, run.depth, t.n, t.columns, chunk) {
				width = len(w.staged) / step * 2
			}
			for ; run.column < t.columns; run.column += width {
				columns := min(width, t.columns-run.column)
				run.codes, run.stride = awqWords(w.staged[:], &o.Data, k, run.depth, t.n+run.column, columns, chunk)
				run.zeros, run.chunks = zeros[run.column/2:], quant.CeilDiv(columns, chunk)
				w.multiplyRun(t, &run)
			}
		}
	}
	if t.looksUp() {
		return
	}
	for m := range t.rows {
		for column := 0; column < t.columns; column += chunk {
			sums := w.sums[m*t.sumStride+column:][:chunk]
			copy(w.values[:], sums)
			w.gather(view[byte](sums), 32, 4*32, view[byte](w.values[:]), 4*w.lanes(), 16, w.lanes()/4)
		}
	}
}

func (w *worker) multiplyRun(t *tile, r *awqRun) {
	sums, scales, x := w.sums[r.column:], w.scales[r.column:], t.x.data[t.x.offset(r.k):]
	ahead, rounder := max(awqAhead, r.depth)*r.stride, float32(1<<16)
	if t.weights.RoundedTo() == quant.F16 {
		rounder = 1 << 13
	}
	switch {
	case t.method == paired:
		w.multiplyPairedRun(t, r, ahead)
		return
	case t.method == split && t.holds(r.k):
		w.multiplyInt16Run(t, r, ahead)
		return
	case t.method == split && r.depth > awqDepth: // floats take twice the room
		first, second := *r, *r
		first.depth = awqDepth
		second.k, second.depth, second.codes = r.k+awqDepth, r.depth-awqDepth, r.codes[awqDepth*r.stride:]
		w.multiplyRun(t, &first)
		w.multiplyRun(t, &second)
		return
	case t.method == tables:
		w.awq.lookUp(sums, view[float32](x), r.codes, r.stride, scales, w.offsets[r.column:], rounder,
			address(r.codes, ahead), r.chunks)
		return
	case t.rows == 1 && t.method == integer:
		w.awq.intDirect(sums, x, r.codes, r.stride, r.zeros, ahead, scales, r.chunks)
		return
	case t.rows == 1 && t.run == shortRun:
		w.awq.floatDirect(sums, view[float32](x), r.codes, r.stride, r.zeros, ahead, scales, rounder, r.depth, r.chunks)
		return
	}
	tile, run := view[byte](w.tile[:]), r.depth
	if t.run != longRun {
		run = t.run
	}
	for column := 0; column < r.chunks*4*w.panel; column += 4 * w.panel {
		codes, zeros := r.codes[column/2:], r.zeros[column/2:]
		if t.method == integer {
			w.awq.decodeBytes(tile, 4*panelFloats, codes, r.stride, zeros, ahead, r.depth)
		} else {
			w.awq.decodeFloats(tile, 4*panelFloats, codes, r.stride, zeros, ahead, scales[column:], rounder, r.depth)
		}
		for p := range 4 {
			at, decoded := column+p*w.panel, w.tile[p*panelFloats:]
			if t.method == integer {
				w.mx.intTiled(sums[at:], t.sumStride, x, t.x.stride, t.rows,
					view[byte](decoded), scales[at:], 0, r.depth/quant.MXBlock, address(tile, 0))
				continue
			}
			whole := r.depth / run * run
			w.floatTiled(sums[at:], t.sumStride, x, t.x.stride, t.rows, decoded, allOnes, run, r.depth/run)
			if whole < r.depth {
				w.floatTiled(sums[at:], t.sumStride, x[4*whole:], t.x.stride, t.rows,
					decoded[whole*w.panel:], allOnes, r.depth-whole, 1)
			}
		}
	}
}

// looksUp reports whether the kernels make a table of the 16 weights that each column can have in a group.
func (p *plan) looksUp() bool { return p.method == tables || p.method == paired }

// loadGroup fills w.scales, and for tables also w.offsets, which are the zero points times the scales.
func (w *worker) loadGroup(t *tile, group int, zeros []byte) {
	o, lanes := t.weights, w.lanes()
	chunkBytes := 4 * lanes * quant.AWQColumns
	for first := 0; first < t.columns; first += segment {
		scales := w.load(w.values[:], &o.Scales, group, t.n+first, min(segment, t.columns-first))
		padded := quant.RoundUp(len(scales), lanes*quant.AWQColumns)
		clear(w.values[len(scales):padded])
		if t.method == integer { // an intBlock has half its unit
			w.weigh(w.values[:], allOnes, 2, padded)
		} else if o.RoundedTo() == quant.F16 {
			w.spoilHugeScales(scales, 1<<12)
		} else if t.method == split {
			w.spoilHugeScales(scales, 1<<124)
		}
		if t.looksUp() {
			copy(w.scales[first:], w.values[:padded])
			w.awq.expand(w.offsets[first:], zeros[first/2:], allZeros[:], w.values[:], padded)
			continue
		}
		dst, src := view[byte](w.scales[first:]), view[byte](w.values[:])
		for lane := 0; lane < lanes; lane += gatherRows {
			for column := 0; column < quant.AWQColumns; column += 4 {
				w.gather(dst[4*(column*lanes+lane):], 4*lanes, chunkBytes,
					src[4*(lane*quant.AWQColumns+column):], 4*quant.AWQColumns, chunkBytes, 4*padded/chunkBytes)
			}
		}
	}
}

// spoilHugeScales leaves to repair the columns whose weights might overflow their type, which the kernels cannot see.
func (w *worker) spoilHugeScales(scales []float32, huge float32) {
	if w.largestBits(scales) >= math.Float32bits(huge) {
		for n, scale := range scales {
			if max(scale, -scale) >= huge {
				scales[n] = math.Float32frombits(infinityBits)
			}
		}
	}
}
