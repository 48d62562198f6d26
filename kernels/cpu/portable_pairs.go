package cpu

import "aiter_go/quant"

// portablePairs say what the pairKernels compute. They are too slow for an instruction set to use them.
var portablePairs = pairKernels{
	prefetch: func(uintptr, int) {},
	order:    orderPairs,
	decodeMX: decodePairs(quant.MXBlock, func(block int) int { return block }),
	decodeNV: decodePairs(quant.NVBlock, func(block int) int { return block }),
	decodeShuffled: decodePairs(quant.MXBlock, func(block int) int {
		return quant.ShuffledScaleIndex(0, block, block+1)
	}),
	decodeAWQ: awqDecodePairs, product: pairProduct,
}

// orderPairs puts pieces of bfloat16 into pairOrder.
func orderPairs(dst, src []byte, pieces int) {
	for k, v := range view[uint16](src)[:pieces*pieceDepth] {
		view[uint16](dst)[k-k%pieceDepth+pairOrder(k%pieceDepth)] = v
	}
}

// decodePairs returns what fills sheets with FP4 weights.
func decodePairs(block int, scaleOffset func(block int) int) pairDecoder {
	return func(sheets []byte, tables []uint16, scales []byte, scaleStride int,
		codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
		for row := range sheetRows {
			for k := range pieces * pieceDepth {
				piece, within := k/pieceDepth, k%pieceDepth
				code := codes[row*rowStride+piece*pieceStride+within/2] >> (k % 2 * 4) & 15
				scale := scales[row*scaleStride+scaleOffset(k/block)]
				view[uint16](sheets[piece*sheetBytes:])[row*pieceDepth+pairOrder(within)] = tables[int(scale)*16+int(code)]
			}
		}
	}
}

// awqDecodePairs fills a run of sheets for every 16 columns of a chunk. A weight is its code times the scale, less the
// offset. The kernels prefetch as many lines as they read: for two rows from ahead on, the given chunk and the later
// ones, then all chunks of the next two rows, and so on.
func awqDecodePairs(sheets, codes []byte, codeStride int, scales, offsets []float32, pieces int, _ uintptr, _, _ int) {
	for n := range maxChunk {
		for k := range pieces * pieceDepth {
			w := float64(awqCode(codes[k*codeStride:], n))*float64(scales[n]) - float64(offsets[n])
			sheet := view[uint16](sheets[n/sheetRows*awqRunBytes+k/pieceDepth*sheetBytes:])
			sheet[n%sheetRows*pieceDepth+pairOrder(k%pieceDepth)] = quant.EncodeBF16(w)
		}
	}
}

// pairProduct adds to sums the products of two runs of sheets by one or two.
func pairProduct(sums []float32, sumStride int,
	a []byte, aStride int, b []byte, bStride, bCount int, pieces int, _ uintptr) {
	for i := range 2 * sheetRows {
		for j := range bCount * sheetRows {
			for piece := range pieces {
				first := view[uint16](a[i/sheetRows*aStride+piece*sheetBytes:])[i%sheetRows*pieceDepth:]
				second := view[uint16](b[j/sheetRows*bStride+piece*sheetBytes:])[j%sheetRows*2:]
				var dot float32
				for k, v := range first[:pieceDepth] {
					dot += quant.DecodeBF16(v) * quant.DecodeBF16(second[k/2*2*sheetRows+k%2])
				}
				sums[i*sumStride+j] += dot
			}
		}
	}
}
