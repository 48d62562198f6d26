package cpu

import (
	"slices"

	"aiter_go/quant"
)

const (
	gatherRows = 8
	// decodedBytes is the size of a decoded panel: half of the L1 cache.
	decodedBytes = 16 << 10
	// windowBytes is the span within which the kernels for FP4 codes prefetch out of order.
	windowBytes = 16 << 10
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
	if t.method != paired && t.rows*t.x.offset(depth) > cachedBytes && t.method != split {
		depth /= 2
	}
	nanos := t.nanos(depth) * group / t.columns
	if t.rows == 1 && t.cached() && (t.method == integer || t.split.inDigits) && w.multiplyRow(t) {
		return
	}
	var part panelPart
	for start := 0; start < t.columns; start += group {
		codesAhead, scalesAhead := rowAddresses(o, t.n+start+group)
		for k := 0; k < o.K && w.proceed(nanos); k += depth {
			for column := start; column < min(start+group, t.columns); column += w.panel {
				part.column, part.first, part.count, part.sides = column, k, min(depth, o.K-k), 0
				blocks := quant.CeilDiv(part.count, block)
				if t.method == paired {
					w.pairs.prefetch(scalesAhead, w.panel*blocks)
				} else {
					w.gatherScales(o, t.n+column, k/block, blocks, scalesAhead)
					clear(w.scales[blocks*w.panel : quant.RoundUp(blocks, pieceDepth/block)*w.panel])
				}
				for row := column; row < min(column+w.panel, t.columns); row += w.lanes() {
					c := &part.codes[part.sides] // a copy of the whole struct would wait for the stores of its fields
					c.data, c.rowStride, c.pieceStride = w.codesOf(o, t.n+row, k, part.count, part.sides)
					part.ahead[part.sides] = codesAhead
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

// multiplyRow is multiplyFP4 for one row of integers, where the time between the kernels' calls counts. It reports
// false, and does nothing, unless those can take all of the tile's codes in place and all of X.
func (w *worker) multiplyRow(t *tile) bool {
	o, s, format, lanes := t.weights, &t.split, w.forFormat(t.weights.Format), w.lanes()
	last, rowStride, pieceStride := codesInPlace(o, t.n+(t.columns-1)/lanes*lanes, 0, o.K)
	if last == nil || !o.Shuffled && len(last) < (lanes-1)*rowStride+quant.RoundUp(o.K/2, 64) ||
		slices.ContainsFunc(s.parts, func(part splitPart) bool { return part.floatRows != 0 }) {
		return false
	}
	pieceBlocks, pieceBytes := pieceDepth/format.block, t.x.offset(pieceDepth)
	nanos := t.nanos(o.K) * w.panel / t.columns
	part := panelPart{codes: [2]fp4Codes{{nil, rowStride, pieceStride}, {nil, rowStride, pieceStride}}}
	for column := 0; column < t.columns && w.proceed(nanos); column += w.panel {
		var codes [2][]byte
		part.column, part.sides = column, min(quant.CeilDiv(t.columns-column, lanes), 2)
		for side := range part.sides {
			codes[side], _, _ = codesInPlace(o, t.n+column+side*lanes, 0, o.K)
		}
		codesAhead, scalesAhead := rowAddresses(o, t.n+column+w.panel)
		codesAhead += windowBytes
		for piece := 0; piece < o.K/pieceDepth; piece += segment / pieceDepth {
			pieces := min(segment, o.K-piece*pieceDepth) / pieceDepth
			w.gatherScales(o, t.n+column, piece*pieceBlocks, pieces*pieceBlocks, scalesAhead)
			scalesAhead += uintptr(w.panel * pieces * pieceBlocks)
			part.first, part.count = piece*pieceDepth, pieces*pieceDepth
			for side := range part.sides {
				from := codes[side][piece*pieceStride:]
				if t.method == integer {
					format.intDirect(w.sums[column+side*lanes:], 0, t.x.data[piece*pieceBytes:], 0, 1,
						w.scales[side*lanes:], from, rowStride, pieceStride, pieces, codesAhead)
				}
				part.codes[side].data, part.ahead[side] = from, codesAhead
				codesAhead += uintptr(lanes * pieces * quant.PieceBytes)
			}
			if t.method == split {
				w.multiplyDigits(t, &part, 0)
			}
		}
	}
	return true
}

// multiplyPanel adds the product of a part and X to w.sums.
func (w *worker) multiplyPanel(t *tile, part *panelPart) {
	x, rows, format := &t.x, t.rows, w.forFormat(t.weights.Format)
	switch {
	case t.method == paired:
		w.multiplyPairs(t, part)
	case t.method == split:
		w.multiplySplit(t, part)
	case x.block != 0 && rows <= directRows:
		w.multiplyDirectly(t, part, format.intDirect, rowRun{0, rows})
	case x.block != 0:
		w.multiplyBytes(t, part, x, rows)
	default:
		w.multiplyFloats(t, part, []rowRun{{0, rows}})
	}
}

func (w *worker) multiplyDirectly(t *tile, part *panelPart, kernel directKernel, rows rowRun) {
	x, sums := t.x.data[rows.first*t.x.stride+t.x.offset(part.first):], w.sums[rows.first*t.sumStride+part.column:]
	pieces := quant.CeilDiv(part.count, pieceDepth)
	for side := range part.sides {
		c := &part.codes[side]
		kernel(sums[side*w.lanes():], t.sumStride, x, t.x.stride, rows.count,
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
func (w *worker) multiplyFloats(t *tile, part *panelPart, runs []rowRun) {
	format, step := w.forFormat(t.weights.Format), decodedBytes/4/w.panel
	if t.run == shortRun && len(runs) == 1 && runs[0].count <= w.floatDirectRows {
		w.multiplyDirectly(t, part, format.floatDirect, runs[0])
		return
	}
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
		for _, rows := range runs {
			w.floatTiled(w.sums[rows.first*t.sumStride+part.column:], t.sumStride,
				t.x.data[rows.first*t.x.stride+4*(part.first+k):], t.x.stride, rows.count, w.tile[:], runScales, run, depth/run)
		}
	}
}

// codesOf returns count elements from first on, of the vector of rows that starts at row n. They are copied to one side
// of w.staged unless a kernel can read them in place.
// Here and in gatherScales, rows past the end hold whatever was there: no result is taken from their lanes.
func (w *worker) codesOf(o *quant.Operand, n, first, count, side int) (src []byte, rowStride, pieceStride int) {
	src, rowStride, pieceStride = codesInPlace(o, n, first, count)
	// The kernels read plain rows in whole cache lines.
	if src != nil && (o.Shuffled || len(src) >= (w.lanes()-1)*rowStride+quant.RoundUp(count/2, 64)) {
		return src, rowStride, pieceStride
	}
	staged := w.staged[side*len(w.staged)/2:]
	for i := range min(w.lanes(), o.Rows-n) {
		loadCodes(staged[i*segment/2:], o, n+i, first, count)
	}
	return staged, segment / 2, quant.PieceBytes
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
