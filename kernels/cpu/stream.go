package cpu

import "aiter_go/quant"

// streamedRows hold the one row of each batch's FP4 activations for the streaming kernels, in four planes: the even
// elements of its intBlocks, the odd ones, their corrections and their units.
type streamedRows struct {
	data  []byte
	plane int
}

func (s *streamedRows) row(batch int) []byte { return s.data[4*s.plane*batch:][:4*s.plane] }

// set copies the blocks from element first to end of a row.
func (s *streamedRows) set(x *activations, batch, first, end int) {
	dst, plane, pairs := view[uint32](s.row(batch)), s.plane/4, x.block/8
	for block := first / x.block; block*x.block < end; block++ {
		src := view[uint32](intBlockAt(x.row(batch), block, x.block))
		for i := range pairs {
			dst[block*pairs+i], dst[plane+block*pairs+i] = src[2*i], src[2*i+1]
		}
		dst[2*plane+block], dst[3*plane+block] = src[2*pairs], src[2*pairs+1]
	}
}

// stream sums a tile of one row, reading the weights in the order of memory where their layout allows that.
//
// Layouts must not change a bit, so every way adds up as streamRows does: block b goes to partial sum b % lanes, and
// those are folded in halves. The other ways keep them in w.sums as [panel][lane][row of the panel].
func (w *worker) stream(t *tile) {
	o, format, lanes := t.weights, w.forFormat(t.weights.Format), w.panel/2
	plain := !o.Shuffled && !o.ScalesShuffled && o.Data.RowsAreContiguous() && o.Scales.RowsAreContiguous()
	if plain && o.K%(lanes*format.block) == 0 {
		for n := 0; n < t.columns && w.proceed(t.nanos(o.K)/4); n += w.panel {
			format.streamRows(w.sums[n:], t.streamed.data, t.streamed.plane, o.Data.From(t.n+n, 0), o.Data.RowStride,
				o.Scales.From(t.n+n, 0), o.Scales.RowStride, min(w.panel, t.columns-n), o.Blocks())
		}
		return
	}
	clear(w.sums[:lanes*quant.RoundUp(t.columns, w.panel)])
	if o.Shuffled && o.Format == quant.MXFP4 && o.Data.Contiguous() {
		w.streamGroups(t)
	} else {
		w.multiplyFP4(t)
	}
	for n := 0; n < t.columns; n += w.panel {
		partials := w.sums[n*lanes:]
		for half := lanes * w.panel / 2; half >= w.panel; half /= 2 {
			w.combine(partials, partials[half:], 1, 1, 1, half)
		}
		copy(w.sums[n:], partials[:w.panel])
	}
}

func (w *worker) streamGroups(t *tile) {
	for start := 0; start < t.columns; start += w.panel {
		_, ahead := rowAddresses(t.weights, t.n+start+w.panel)
		for first := 0; first < t.weights.Blocks() && w.proceed(w.panel*segmentBlocks); first += segmentBlocks {
			blocks := min(segmentBlocks, t.weights.Blocks()-first)
			w.gatherScales(t.weights, t.n+start, first, blocks, ahead+uintptr(first*w.panel))
			for row := 0; row < min(w.panel, t.columns-start); row += quant.WeightGroupRows {
				codes, _, _ := codesInPlace(t.weights, t.n+start+row, first*quant.MXBlock, 0)
				partials := w.sums[start*w.panel/2+row:]
				w.streamGroup(partials, t.streamed.data, t.streamed.plane, first, codes, w.scales[row:], blocks)
			}
		}
	}
}
