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
func orderPairs(dst []byte, dstStride int, src []byte, pieces int) {
	for k, v := range view[uint16](src)[:pieces*pieceDepth] {
		view[uint16](dst[k/pieceDepth*dstStride:])[pairOrder(k%pieceDepth)] = v
	}
}

// decodePairs returns what fills sheets of a first operand with FP4 weights.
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

// awqDecodePairs fills sheets of a second operand with a chunk: one run of them for each column of the words.
func awqDecodePairs(sheets []byte, columnBytes int,
	codes []byte, codeStride int, zeros []byte, _ int, scales []float32, pieces int) {
	for n := range maxChunk {
		word, column := n/quant.AWQColumns, n%quant.AWQColumns
		for k := range pieces * pieceDepth {
			steps := float64(awqCode(codes[k*codeStride:], n)) - float64(awqCode(zeros, n))
			sheet, at := view[uint16](sheets[column*columnBytes+k/pieceDepth*sheetBytes:]), pairOrder(k%pieceDepth)
			sheet[(at/2*sheetRows+word)*2+at%2] = quant.EncodeBF16(steps * float64(scales[column*sheetRows+word]))
		}
	}
}

// pairProduct adds to sums the products of aCount by bCount runs of sheets. Each count is 1 or 2, and one is 2.
func pairProduct(sums []float32, sumStride int,
	a []byte, aStride, aCount int, b []byte, bStride, bCount int, pieces int, _ uintptr) {
	for i := range aCount * sheetRows {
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
