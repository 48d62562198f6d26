package cpu

import "aiter_go/quant"

const (
	gatherRows = 8
	// decodedFloats is the size of a panel that floatTiled decodes: half of the L1 cache.
	decodedFloats = 4096
)

// multiplyFP4 adds the tile's products to w.sums.
//
// While X fits the cache, each panel is read from end to end, which suits memory best. Otherwise all the tile's panels
// use one segment of X in turn. Either way the kernels prefetch the rows that follow such a group, in memory order.
func (w *worker) multiplyFP4(t *tile) {
	format, group, depth := w.forFormat(t.weights.Format), w.panel, segment
	if !t.cached() {
		group = t.columns
	}
	if t.rows*t.x.offset(depth) > cachedBytes {
		depth /= 2
	}
	for start := 0; start < t.columns; start += group {
		codesAhead, scalesAhead := rowAddresses(t.weights, t.n+start+group)
		for k := 0; k < t.weights.K && w.proceed(t.nanos(depth)*group/t.columns); k += depth {
			count := min(depth, t.weights.K-k)
			blocks := quant.CeilDiv(count, format.block)
			for column := start; column < min(start+group, t.columns); column += w.panel {
				w.gatherCodes(t.weights, t.n+column, k, count)
				w.gatherScales(t.weights, t.n+column, k/format.block, blocks, scalesAhead)
				w.multiplyPanel(t, column, k, blocks, codesAhead)
				codesAhead += uintptr(w.panel * count / 2)
				scalesAhead += uintptr(w.panel * blocks)
			}
		}
	}
}

// rowAddresses returns about where the codes and scales of a row start, even if it lies past the end.
func rowAddresses(o *quant.Operand, row int) (codes, scales uintptr) {
	codeOffset, scaleOffset := row*o.Data.RowStride, row*o.Scales.RowStride
	if o.Shuffled {
		codeOffset = row * o.K / 2
	}
	if o.ScalesShuffled { // two panels may share their tiles of scales, so look that far
		scaleOffset = quant.RoundUp(row, quant.ScaleTileRows) * quant.RoundUp(o.Blocks(), quant.ScaleTileCols)
	}
	return address(o.Data.Data, codeOffset), address(o.Scales.Data, scaleOffset)
}

// multiplyPanel adds the product of the gathered panel and X, from element first on, to a column of w.sums.
func (w *worker) multiplyPanel(t *tile, column, first, blocks int, ahead uintptr) {
	sums := w.sums[column:]
	switch format, x := w.forFormat(t.weights.Format), t.x.data[t.x.offset(first):]; t.method {
	case intStreamed:
		format.intPartials(w.sums[column*w.panel/2:], 0, x, 0, 1, w.codes[:], w.scales[:], blocks, ahead)
	case intDirect:
		format.intProduct(sums, t.sumStride, x, t.x.stride, t.rows, w.codes[:], w.scales[:], blocks, ahead)
	case splitDirect:
		if rows := t.digits.rowsNeeded(first); rows > 0 {
			x = t.digits.data[t.digits.offset(first):]
			format.intProduct(sums, t.sumStride, x, t.digits.stride, rows, w.codes[:], w.scales[:], blocks, ahead)
			return
		}
		fallthrough
	case floatDirect:
		format.floatProduct(sums, t.sumStride, x, t.x.stride, t.rows, w.codes[:], w.scales[:], blocks, ahead)
	default:
		step := decodedFloats / w.panel / format.block
		for block := 0; block < blocks; block += step {
			k, count := block*format.block, min(step, blocks-block)
			done := k / 2 * w.panel
			format.decodeTile(w.tile[:], w.codes[done:], w.scales[block*w.panel:], count, ahead+uintptr(done))
			w.tileProduct(sums, t.sumStride, x[4*k:], t.x.stride, t.rows, w.tile[:], count*format.block)
		}
	}
}

// gatherCodes fills w.codes with count elements from first on, of the panel that starts at row n.
// Here and in gatherScales, rows past the end hold whatever was there: no result is taken from their lanes.
func (w *worker) gatherCodes(o *quant.Operand, n, first, count int) {
	for row := n; row < min(n+w.panel, o.Rows); row += gatherRows {
		src, rowStride, pieceStride := codesInPlace(o, row, first, count)
		if rows := min(gatherRows, o.Rows-row); src == nil || rows < gatherRows {
			src, rowStride, pieceStride = w.staged[:], segment/2, quant.PieceBytes
			for i := range rows {
				loadCodes(src[i*rowStride:], o, row+i, first, count)
			}
		}
		w.gather(w.codes[4*(row-n):], 4*w.panel, src, rowStride, pieceStride, quant.CeilDiv(count, pieceDepth))
	}
}

// gatherScales fills w.scales for the same panel.
func (w *worker) gatherScales(o *quant.Operand, n, first, blocks int, ahead uintptr) {
	padded := quant.RoundUp(blocks, quant.ScaleTileCols)
	if o.ScalesShuffled && o.Scales.Contiguous() {
		tiles := o.Scales.Data[quant.ShuffledScaleIndex(n-n%quant.ScaleTileRows, first, o.Blocks()):]
		if len(tiles) >= padded*quant.ScaleTileRows {
			w.scalesShuffled(w.scales[:], tiles, padded, uint32(n%quant.ScaleTileRows/16), ahead)
			return
		}
	}
	if !o.ScalesShuffled && o.Scales.RowStride == 1 { // column-major, as aiter's quantizer leaves them
		values, rows := scaleValues(w.forFormat(o.Format).block), min(w.panel, o.Rows-n)
		for block := range blocks {
			dst := w.scales[block*w.panel:][:rows]
			for i, b := range o.Scales.From(n, first+block)[:rows] {
				dst[i] = values[b]
			}
		}
		return
	}
	pieces := quant.CeilDiv(blocks, quant.PieceBytes)
	for row := n; row < min(n+w.panel, o.Rows); row += gatherRows {
		src, rowStride, rows := []byte(nil), o.Scales.RowStride, min(gatherRows, o.Rows-row)
		if !o.ScalesShuffled && o.Scales.RowsAreContiguous() {
			src = o.Scales.From(row, first)
		}
		// A last piece may run on into the next row, but not past the tensor.
		if len(src) < (gatherRows-1)*rowStride+pieces*quant.PieceBytes {
			src, rowStride = w.staged[:], segmentBlocks
			for i := range rows {
				loadScales(src[i*rowStride:][:blocks], o, row+i, first)
			}
		}
		w.gather(w.gatheredScales[4*(row-n):], 4*w.panel, src, rowStride, quant.PieceBytes, pieces)
	}
	w.forFormat(o.Format).scalesGathered(w.scales[:], w.gatheredScales[:], padded, 0, ahead)
}
