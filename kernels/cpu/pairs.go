package cpu

import (
	"math"

	"aiter_go/quant"
)

// The method paired uses the instructions that multiply pairs of bfloat16 and sum in float32. Every weight is exactly
// a bfloat16, and so are the activations that take this method.
//
// Both operands come in sheets: a piece of 16 rows, in pairOrder. Those of the weights are [row][pair], and those of X
// [pair][row]; the sums are [row of the weights][row of X].
const (
	sheetRows  = 16
	sheetBytes = sheetRows * 2 * pieceDepth
	// pairedRows takes the place of tileRows.
	pairedRows = 256
	// pairedDepth is how many k of a panel are decoded at once, and awqPairedDepth how many of a chunk.
	pairedDepth, awqPairedDepth = 512, 128
	// awqRunBytes is the distance between the sheets of a chunk's columns, 16 at a time. Assembly knows it.
	awqRunBytes = awqPairedDepth/pieceDepth*sheetBytes + 64
)

// pairKernels exist for panels of two sheets. The product flushes subnormals to zero.
// A decoder and a product each prefetch half as many bytes as their weights had.
type pairKernels struct {
	// leastRows is the number of rows of X from which they beat the float kernels, and leastIntRows the integer ones.
	leastRows, leastIntRows int
	// invariant says that they are not much slower even for one row, and so serve all in the batch-invariant mode.
	invariant bool
	// take and release, if there are such, surround a thread's products.
	take, release func(saved []byte)

	prefetch                           func(ahead uintptr, bytes int)
	order                              func(dst, src []byte, pieces int)
	decodeMX, decodeNV, decodeShuffled pairDecoder
	decodeAWQ                          func(sheets, codes []byte, codeStride int, scales, offsets []float32, pieces int,
		ahead uintptr, chunk, chunks int)
	product func(sums []float32, sumStride int,
		a []byte, aStride int, b []byte, bStride, bCount int, pieces int, ahead uintptr)
}

type pairDecoder func(sheets []byte, tables []uint16, scales []byte, scaleStride int,
	codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)

// pairOrder returns where an element lies in its piece: as four shifts of 16-bit words take the nibbles apart.
func pairOrder(k int) int { return k%4*8 + k/4 }

var mxPairTables, nvPairTables = pairTables(&e8m0Values), pairTables(&e4m3Values)

// pairTables returns the bfloat16 of every code under every scale. NaN leaves to repair the weights that would be
// flushed, and those so large that an activation that is flushed could matter.
func pairTables(scales *[256]float32) (tables []uint16) {
	for _, scale := range scales {
		for _, v := range e2m1Values {
			w := float64(v) * float64(scale)
			if size := math.Abs(w); size != 0 && (size < 0x1p-126 || size > 0x1p64) {
				w = math.NaN()
			}
			tables = append(tables, quant.EncodeBF16(w))
		}
	}
	return tables
}

// pairedX holds the activations as sheets, those of each 16 rows together.
type pairedX struct {
	data []byte
	// stride is the number of bytes for each row.
	stride int
}

func (x *pairedX) sheets(m, k int) []byte { return x.data[m*x.stride+k/pieceDepth*sheetBytes:] }

func (x *pairedX) value(m, k int) float64 {
	at, sheet := pairOrder(k%pieceDepth), view[uint16](x.sheets(m-m%sheetRows, k))
	return float64(quant.DecodeBF16(sheet[(at/2*sheetRows+m%sheetRows)*2+at%2]))
}

// preparePairs fills a segment of the sheets that start at row m. Those of rows past the end hold whatever was there.
func (w *worker) preparePairs(t *tile, m, first, count int) {
	dst, pieces, x := t.pairs.sheets(m, first), quant.CeilDiv(count, pieceDepth), &t.job.X
	const stagedStride = 2*segment + 64
	for start := 0; start < min(sheetRows, x.Rows-m); start += gatherRows {
		for i := start; i < min(start+gatherRows, x.Rows-m); i++ {
			w.pairs.order(view[byte](w.tile[:])[(i-start)*stagedStride:], w.bf16Row(t, m+i, first, count), pieces)
		}
		w.gather(dst[4*start:], 4*sheetRows, 16*sheetRows, view[byte](w.tile[:]), stagedStride, 16, 4*pieces)
	}
}

// bf16Row returns a segment of a row of X, padded to whole pieces. FP4 rows also become intBlocks, for repair.
func (w *worker) bf16Row(t *tile, m, first, count int) []byte {
	x, padded := &t.job.X.Data, quant.RoundUp(count, pieceDepth)
	switch {
	case t.x.block != 0:
		w.prepareRow(t, m, first, count)
		for i, scale := range w.scaleBytes[:quant.CeilDiv(count, quant.MXBlock)] {
			w.factors[i] = e8m0Values[scale]
		}
		w.mx.expand(w.values[:], w.codeBytes[:], quant.PieceBytes, w.factors[:], 1, padded/pieceDepth)
	case x.RowsAreContiguous() && count == padded:
		return x.From(t.xRow(m), first)
	default:
		w.load(w.values[:], x, t.xRow(m), first, count)
	}
	w.bf16.narrow(w.staged[:], w.values[:], padded)
	return w.staged[:]
}

// multiplyPaired sets w.sums to the tile's products.
func (w *worker) multiplyPaired(t *tile) {
	if w.pairs.take != nil {
		w.pairs.take(w.tileShapes[:])
		defer w.pairs.release(w.tileShapes[:])
	}
	stride := t.transposedStride()
	clear(w.transposed[:quant.RoundUp(t.columns, w.panel)*stride])
	w.multiply(t)
	for n := 0; n < t.columns; n += gatherRows {
		w.gather(view[byte](w.sums[n:]), 4*t.sumStride, 16*t.sumStride,
			view[byte](w.transposed[n*stride:]), 4*stride, 16, quant.CeilDiv(t.rows, 4))
	}
}

// transposedStride is the distance between the rows of buffers.transposed: an odd number of cache lines.
func (p *plan) transposedStride() int { return (quant.CeilDiv(p.rows, sheetRows) | 1) * sheetRows }

// multiplyPairs adds the product of a part and X to w.transposed.
func (w *worker) multiplyPairs(t *tile, part *panelPart) {
	const sideBytes = pairedDepth / pieceDepth * sheetBytes
	sheets, stride, ahead := view[byte](w.tile[:]), t.transposedStride(), part.ahead[0]
	depth := pairedDepth
	if t.rows <= 4*sheetRows { // decoding then takes most of the time, and is faster with room to spare in the L1 cache
		depth /= 2
	}
	for k := 0; k < part.count; k += depth {
		count := min(depth, part.count-k)
		pieces := quant.CeilDiv(count, pieceDepth)
		for side, c := range part.codes[:part.sides] {
			decode, tables, scales, scaleStride := w.pairScales(t.weights, t.n+part.column+side*sheetRows, part.first+k, count)
			decode(sheets[side*sideBytes:], tables, scales, scaleStride,
				c.data[k/pieceDepth*c.pieceStride:], c.rowStride, c.pieceStride, pieces, ahead)
			ahead += uintptr(sheetRows * count / 4)
		}
		for m := 0; m < t.rows; m += 2 * sheetRows {
			w.pairs.product(w.transposed[part.column*stride+m:], stride, sheets, sideBytes,
				t.pairs.sheets(m, part.first+k), sheetRows*t.pairs.stride, t.sheetsFrom(m), pieces, ahead)
		}
		ahead += uintptr(w.panel * count / 4)
	}
}

// sheetsFrom returns how many sheets of X a product takes from row m on.
func (t *tile) sheetsFrom(m int) int { return min(quant.CeilDiv(t.rows-m, sheetRows), 2) }

// pairScales returns the scales of a sheet's rows for count elements from first on, in place if a decoder can read
// them there, and that decoder.
func (w *worker) pairScales(o *quant.Operand,
	n, first, count int) (_ pairDecoder, tables []uint16, _ []byte, stride int) {
	decode, tables, block := w.pairs.decodeMX, mxPairTables, quant.MXBlock
	if o.Format == quant.NVFP4 {
		decode, tables, block = w.pairs.decodeNV, nvPairTables, quant.NVBlock
	}
	switch whole := n+sheetRows <= o.Rows && count%pieceDepth == 0; {
	case whole && o.ScalesShuffled && o.Scales.Contiguous():
		return w.pairs.decodeShuffled, tables, o.Scales.Data[quant.ShuffledScaleIndex(n, first/block, o.Blocks()):], 4
	case whole && !o.ScalesShuffled && o.Scales.RowsAreContiguous():
		return decode, tables, o.Scales.From(n, first/block), o.Scales.RowStride
	}
	staged := w.gatheredScales[:sheetRows*segmentBlocks]
	clear(staged)
	for i := range min(sheetRows, o.Rows-n) {
		loadScales(staged[i*segmentBlocks:][:quant.CeilDiv(count, block)], o, n+i, first/block)
	}
	return decode, tables, staged, segmentBlocks
}

// multiplyPairedRun adds the product of a run and X to w.transposed.
func (w *worker) multiplyPairedRun(t *tile, r *awqRun, ahead int) {
	sheets, stride, pieces := view[byte](w.tile[:]), t.transposedStride(), r.depth/pieceDepth
	for chunk := range r.chunks {
		first, prefetched := r.column+chunk*maxChunk, chunk*r.depth/2
		w.pairs.decodeAWQ(sheets, r.codes[chunk*maxChunk/2:], r.stride, w.scales[first:], w.offsets[first:], pieces,
			address(r.codes, ahead+prefetched/r.chunks*2*r.stride), prefetched%r.chunks, r.chunks)
		for m := 0; m < t.rows; m += 2 * sheetRows {
			for n := 0; n < min(maxChunk, t.columns-first); n += w.panel {
				w.pairs.product(w.transposed[(first+n)*stride+m:], stride, sheets[n/sheetRows*awqRunBytes:], awqRunBytes,
					t.pairs.sheets(m, r.k), sheetRows*t.pairs.stride, t.sheetsFrom(m), pieces, address(sheets, 0))
			}
		}
	}
}
