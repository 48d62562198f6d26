package cpu

import "aiter_go/quant"

const (
	gatherRows = 8
	// decodedBytes is the size of a decoded panel: half of the L1 cache.
	decodedBytes = 16 << 10
)

// A panelPart is a segment of the weights' rows that a product takes at once, whose scales are in w.scales.
type panelPart struct {
	// column is where the panel's sums start.
	column, first, count int
	// codes and ahead are where each vector of rows lies, and what to prefetch while reading it.
	codes [2]fp4Codes
	ahead [2]uintptr
	sides int
}

// fp4Codes are rows of codes as the kernels take them.
type fp4Codes struct {
	data                   []byte
	rowStride, pieceStride int
}

// multiplyFP4 adds the tile's products to w.sums.
//
// While X fits the cache, each panel is read from end to end, which suits memory best. Otherwise all the tile's panels
// use one segment of X in turn. Either way the kernels prefetch the rows that follow such a group, in memory order.
func (w *worker) multiplyFP4(t *tile) {
	o, block, group, depth := t.weights, w.forFormat(t.weights.Format).block, w.panel, segment
	if !t.cached() {
		group = t.columns
	}
	if t.method != paired && t.rows*t.x.offset(depth) > cachedBytes {
		depth /= 2
	}
	nanos := t.nanos(depth) * group / t.columns
	near := o.Shuffled && group == w.panel && t.rows == 1 && t.method != paired
	for start := 0; start < t.columns; start += group {
		codesAhead, scalesAhead := rowAddresses(o, t.n+start+group)
		for k := 0; k < o.K && w.proceed(nanos); k += depth {
			for column := start; column < min(start+group, t.columns); column += w.panel {
				part := panelPart{column: column, first: k, count: min(depth, o.K-k)}
				blocks := quant.CeilDiv(part.count, block)
				if t.method == paired {
					w.pairs.prefetch(scalesAhead, w.panel*blocks)
				} else {
					w.gatherScales(o, t.n+column, k/block, blocks, scalesAhead)
					clear(w.scales[blocks*w.panel : quant.RoundUp(blocks, pieceDepth/block)*w.panel])
				}
				for row := column; row < min(column+w.panel, t.columns); row += w.lanes() {
					part.codes[part.sides] = w.codesOf(o, t.n+row, k, part.count, part.sides)
					part.ahead[part.sides] = codesAhead
					if near {
						part.ahead[part.sides] = w.nextShuffled(o, t.n+row, k, depth)
					}
					part.sides++
					codesAhead += uintptr(w.lanes() * part.count / 2)
				}
				w.multiplyPanel(t, &part)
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

// nextShuffled returns a vector of rows' share of the segment that follows the one at k. Shuffled panels lie in the
// order of their use, and looking no further wastes least where another thread takes over.
func (w *worker) nextShuffled(o *quant.Operand, row, k, depth int) uintptr {
	if k += depth; k >= o.K {
		row, k = row+w.panel, 0
	}
	within := row % quant.WeightGroupRows
	return address(o.Data.Data, quant.ShuffledWeightIndex(row-within, k/2, o.K/2)+within*min(depth, o.K-k)/2)
}

// multiplyPanel adds the product of a part and X to w.sums.
func (w *worker) multiplyPanel(t *tile, part *panelPart) {
	x, rows := &t.x, t.rows
	if t.method == split {
		if needed := t.digits.rowsNeeded(part.first); needed > 0 {
			x, rows = &t.digits.activations, needed
		}
	}
	format := w.forFormat(t.weights.Format)
	switch {
	case t.method == paired:
		w.multiplyPairs(t, part)
	case x.block != 0 && rows <= directRows:
		w.multiplyDirectly(t, part, format.intDirect, x, rows)
	case x.block != 0:
		w.multiplyBytes(t, part, x, rows)
	case t.run == shortRun && rows <= w.floatDirectRows:
		w.multiplyDirectly(t, part, format.floatDirect, x, rows)
	default:
		w.multiplyFloats(t, part)
	}
}

func (w *worker) multiplyDirectly(t *tile, part *panelPart, kernel directKernel, x *activations, rows int) {
	offset, pieces := x.offset(part.first), quant.CeilDiv(part.count, pieceDepth)
	for side, c := range part.codes[:part.sides] {
		kernel(w.sums[part.column+side*w.lanes():], t.sumStride, x.data[offset:], x.stride, rows,
			w.scales[side*w.lanes():], c.data, c.rowStride, c.pieceStride, pieces, part.ahead[side])
	}
}

func (w *worker) multiplyBytes(t *tile, part *panelPart, x *activations, rows int) {
	format, tile, step := w.forFormat(t.weights.Format), view[byte](w.tile[:]), decodedBytes/w.panel
	for k := 0; k < part.count; k += step {
		piece, pieces := k/pieceDepth, quant.CeilDiv(min(step, part.count-k), pieceDepth)
		for side, c := range part.codes[:part.sides] { // too short to hide the wait for memory: the product prefetches
			w.decodeBytes(tile[4*side*w.lanes():],
				c.data[piece*c.pieceStride:], c.rowStride, c.pieceStride, pieces, address(tile, 0))
		}
		format.intTiled(w.sums[part.column:], t.sumStride, x.data[x.offset(part.first+k):], x.stride, rows,
			tile, w.scales[k/format.block*w.panel:], w.panel, pieces*pieceDepth/format.block, part.ahead[0]+uintptr(k/2*w.panel))
	}
}

// multiplyFloats scales the weights if it sums them in one run. Short runs are scaled as floatDirect does it.
func (w *worker) multiplyFloats(t *tile, part *panelPart) {
	format, step := w.forFormat(t.weights.Format), decodedBytes/4/w.panel
	for k := 0; k < part.count; k += step {
		piece, pieces := k/pieceDepth, quant.CeilDiv(min(step, part.count-k), pieceDepth)
		depth, scales := pieces*pieceDepth, w.scales[k/format.block*w.panel:]
		run, weightScales, runScales := depth, scales, allOnes
		if t.run != longRun {
			run, weightScales, runScales = t.run, allOnes, w.others[:]
			for i := range depth / run {
				copy(runScales[i*w.panel:][:w.panel], scales[i*run/format.block*w.panel:])
			}
		}
		for side, c := range part.codes[:part.sides] {
			format.decodeFloats(w.tile[side*w.lanes():], weightScales[side*w.lanes():],
				c.data[piece*c.pieceStride:], c.rowStride, c.pieceStride, pieces, part.ahead[side]+uintptr(k/2*w.lanes()))
		}
		w.floatTiled(w.sums[part.column:], t.sumStride, t.x.data[4*(part.first+k):], t.x.stride, t.rows,
			w.tile[:], runScales, run, depth/run)
	}
}

// codesOf returns count elements from first on, of the vector of rows that starts at row n. They are copied to one side
// of w.staged unless a kernel can read them in place.
// Here and in gatherScales, rows past the end hold whatever was there: no result is taken from their lanes.
func (w *worker) codesOf(o *quant.Operand, n, first, count, side int) fp4Codes {
	src, rowStride, pieceStride := codesInPlace(o, n, first, count)
	// The kernels read plain rows in whole cache lines.
	if src != nil && (o.Shuffled || len(src) >= (w.lanes()-1)*rowStride+quant.RoundUp(count/2, 64)) {
		return fp4Codes{src, rowStride, pieceStride}
	}
	staged := w.staged[side*len(w.staged)/2:]
	for i := range min(w.lanes(), o.Rows-n) {
		loadCodes(staged[i*segment/2:], o, n+i, first, count)
	}
	return fp4Codes{staged, segment / 2, quant.PieceBytes}
}

// gatherScales fills w.scales for the panel that starts at row n.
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
		w.gather(w.gatheredScales[4*(row-n):], 4*w.panel, 16*w.panel, src, rowStride, quant.PieceBytes, pieces)
	}
	w.forFormat(o.Format).scalesGathered(w.scales[:], w.gatheredScales[:], padded, 0, ahead)
}
