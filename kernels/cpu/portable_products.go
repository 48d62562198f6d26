package cpu

import (
	"encoding/binary"

	"aiter_go/quant"
)

// weightOffset makes integer weights unsigned, as the instructions for dot products want them.
const weightOffset = 16

// eachWord calls do with the eight codes from element 8 * word on, for a vector of rows.
func eachWord(codes []byte, rowStride, pieceStride, pieces int, do func(word, row int, eight uint32)) {
	for row := range portableLanes {
		for word := range 4 * pieces {
			do(word, row, binary.LittleEndian.Uint32(codes[row*rowStride+word/4*pieceStride+word%4*4:]))
		}
	}
}

// byteIndex returns where a weight lies in a panel of bytes: [k / 4][row of the panel][k % 4], with k in intOrder.
func byteIndex(k, row int) int { return (intOrder(k)/4*portablePanel+row)*4 + intOrder(k)%4 }

// decodeBytes fills one side of a panel of bytes with a vector of rows, doubled and plus weightOffset.
func decodeBytes(tile, codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	eachWord(codes, rowStride, pieceStride, pieces, func(word, row int, eight uint32) {
		for i := range 8 {
			tile[byteIndex(8*word+i, row)] = byte(doubledE2M1[eight>>(4*i)&15] + weightOffset)
		}
	})
}

// decodeFloats fills one side of a panel of floats, [k][row of the panel], with a vector of rows times their scales.
func (f portableFormat) decodeFloats(tile, scales []float32,
	codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	eachWord(codes, rowStride, pieceStride, pieces, func(word, row int, eight uint32) {
		scale := scales[8*word/int(f)*portablePanel+row]
		for i := range 8 {
			tile[(8*word+i)*portablePanel+row] = e2m1Values[eight>>(4*i)&15] * scale
		}
	})
}

// addBlock adds the products of an intBlock and the first len(sums) rows of a panel of bytes.
func addBlock(sums []float32, x intBlock, tile []byte, scales []float32) {
	block := len(x) - intBlockTrailer
	for n := range sums {
		dot := int32(binary.LittleEndian.Uint32(x[block:]))
		for k := 0; k < block; k += 4 {
			w, v := (*[4]byte)(tile[k*portablePanel+4*n:]), (*[4]byte)(x[k:])
			term := func(i int) int32 { return int32(w[i]) * int32(int8(v[i])) }
			dot += term(0) + term(1) + term(2) + term(3)
		}
		sums[n] += float32(dot) * (scales[n] * x.halfUnit())
	}
}

// addRun adds the scaled products of x and the first len(sums) rows, a multiple of 4, of a panel of floats.
func addRun(sums, x, tile, scales []float32) {
	for n := 0; n < len(sums); n += 4 {
		var a, b, c, d float32
		for k, v := range x {
			w := (*[4]float32)(tile[k*portablePanel+n:])
			a, b, c, d = a+v*w[0], b+v*w[1], c+v*w[2], d+v*w[3]
		}
		to, by := (*[4]float32)(sums[n:]), (*[4]float32)(scales[n:])
		to[0], to[1], to[2], to[3] = to[0]+a*by[0], to[1]+b*by[1], to[2]+c*by[2], to[3]+d*by[3]
	}
}

// intTiled adds the products of rows of intBlocks and a panel of bytes to sums.
func (f portableFormat) intTiled(sums []float32, sumStride int, x []byte, xStride, rows int,
	tile []byte, scales []float32, scaleStride, blocks int, _ uintptr) {
	for m := range rows {
		for block := range blocks {
			addBlock(sums[m*sumStride:][:portablePanel], intBlockAt(x[m*xStride:], block, int(f)),
				tile[block*int(f)*portablePanel:], scales[block*scaleStride:])
		}
	}
}

// floatTiled adds the products of rows of float32 and a panel of floats to sums, in runs with scales of their own.
func floatTiled(sums []float32, sumStride int, x []byte, xStride, rows int, tile, scales []float32, run, runs int) {
	for m := range rows {
		for i := range runs {
			addRun(sums[m*sumStride:][:portablePanel], view[float32](x[m*xStride:])[i*run:][:run],
				tile[i*run*portablePanel:], scales[i*portablePanel:])
		}
	}
}

// intDirect has the bits of decodeBytes and intTiled, for a vector of rows.
func (f portableFormat) intDirect(sums []float32, sumStride int, x []byte, xStride, rows int,
	scales []float32, codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	for m := range rows {
		for block := range pieces * pieceDepth / int(f) {
			xs, k := intBlockAt(x[m*xStride:], block, int(f)), block*int(f)
			for n, scale := range scales[block*portablePanel:][:portableLanes] {
				var dot int32
				for i, w := range view[uint32](codes[n*rowStride+k/pieceDepth*pieceStride+k%pieceDepth/2:][:f/2]) {
					v := (*[8]byte)(xs[8*i:])
					term := func(k int) int32 { return int32(doubledE2M1[w>>(4*k)&15]) * int32(int8(v[intOrder(k)])) }
					dot += term(0) + term(1) + term(2) + term(3) + term(4) + term(5) + term(6) + term(7)
				}
				sums[m*sumStride+n] += float32(dot) * (scale * xs.halfUnit())
			}
		}
	}
}

// floatDirect has the bits of decodeFloats without scales and floatTiled in short runs, for a vector of rows.
func (f portableFormat) floatDirect(sums []float32, sumStride int, x []byte, xStride, rows int,
	scales []float32, codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	for m := range rows {
		for k := 0; k < pieces*pieceDepth; k += shortRun {
			xs, run := (*[shortRun]float32)(view[float32](x[m*xStride:])[k:]), codes[k/pieceDepth*pieceStride+k%pieceDepth/2:]
			for n := 0; n < portableLanes; n += 2 {
				first, second := binary.LittleEndian.Uint64(run[n*rowStride:]), binary.LittleEndian.Uint64(run[(n+1)*rowStride:])
				var a, b float32
				for _, v := range xs {
					a, b = a+v*e2m1Values[first&15], b+v*e2m1Values[second&15]
					first, second = first>>4, second>>4
				}
				to, by := (*[2]float32)(sums[m*sumStride+n:]), (*[2]float32)(scales[k/int(f)*portablePanel+n:])
				to[0], to[1] = to[0]+a*by[0], to[1]+b*by[1]
			}
		}
	}
}

func awqCode(words []byte, column int) uint32 {
	return binary.LittleEndian.Uint32(words[column/quant.AWQColumns*4:]) >> quant.AWQShift(column) & 15
}

// awqExpand decodes a row of AWQ words, without rounding.
func awqExpand(dst []float32, codes []byte, zeros, scales []float32, count int) {
	for n := range count {
		dst[n] = (float32(awqCode(codes, n)) - zeros[n]) * scales[n]
	}
}

const portableChunk = portableLanes * quant.AWQColumns

// eachAWQStep calls do with the codes of a chunk, less their zero points. Its n counts woven columns.
func eachAWQStep(codes []byte, codeStride int, zeros []byte, depth int, do func(k, n int, steps int32)) {
	for n := range portableChunk {
		column := n%portableLanes*quant.AWQColumns + n/portableLanes
		zero := awqCode(zeros, column)
		for k := range depth {
			do(k, n, int32(awqCode(codes[k*codeStride:], column)-zero))
		}
	}
}

// awqDecodeBytes fills four panels of bytes with a chunk's steps plus weightOffset.
func awqDecodeBytes(tile []byte, panelBytes int, codes []byte, codeStride int, zeros []byte, _, depth int) {
	eachAWQStep(codes, codeStride, zeros, depth, func(k, n int, steps int32) {
		tile[n/portablePanel*panelBytes+byteIndex(k, n%portablePanel)] = byte(steps + weightOffset)
	})
}

// awqDecodeFloats fills four panels of floats with a chunk's weights, without their low log2(rounder) bits, ties to
// even. A weight's product with rounder is exact, so it does not matter whether the compiler fuses that.
func awqDecodeFloats(tile []byte, panelBytes int,
	codes []byte, codeStride int, zeros []byte, _ int, scales []float32, rounder float32, depth int) {
	floats := view[float32](tile)
	eachAWQStep(codes, codeStride, zeros, depth, func(k, n int, steps int32) {
		w := float32(steps) * scales[n]
		floats[n/portablePanel*panelBytes/4+k*portablePanel+n%portablePanel] = float32(w*rounder+w) - w*rounder
	})
}

// awqIntDirect has the bits of awqDecodeBytes and intTiled, for one intBlock.
func awqIntDirect(sums []float32, x, codes []byte, codeStride int, zeros []byte, _ int, scales []float32, chunks int) {
	var tile [portableChunk * quant.MXBlock]byte
	for n := 0; n < chunks*portableChunk; n += portablePanel {
		if n%portableChunk == 0 {
			awqDecodeBytes(tile[:], len(tile)/4, codes[n/2:], codeStride, zeros[n/2:], 0, quant.MXBlock)
		}
		addBlock(sums[n:][:portablePanel], intBlockAt(x, 0, quant.MXBlock), tile[n%portableChunk*quant.MXBlock:], scales[n:])
	}
}

// awqFloatDirect has the bits of awqDecodeFloats and floatTiled, for one short run of one row.
func awqFloatDirect(sums, x []float32,
	codes []byte, codeStride int, zeros []byte, _ int, scales []float32, rounder float32, depth, chunks int) {
	var tile [portableChunk * shortRun]float32
	for n := 0; n < chunks*portableChunk; n += portablePanel {
		if n%portableChunk == 0 {
			awqDecodeFloats(view[byte](tile[:]), len(tile), codes[n/2:], codeStride, zeros[n/2:], 0, scales[n:], rounder, depth)
		}
		addRun(sums[n:][:portablePanel], x[:depth], tile[n%portableChunk*shortRun:], allOnes)
	}
}

// awqLookUp adds the product of tableDepth rows and one row of X to sums. A weight is its code times the scale, less
// the offset, and is rounded as in awqDecodeFloats. Sums, scales and offsets are in the order of the columns.
func awqLookUp(sums, x []float32,
	codes []byte, codeStride int, scales, offsets []float32, rounder float32, _ uintptr, chunks int) {
	for n := range chunks * portableChunk {
		var table, partial [16]float32
		for code := range table {
			w := float32(code)*scales[n] - offsets[n]
			table[code] = float32(w*rounder+w) - w*rounder
		}
		for k, v := range x[:tableDepth] {
			partial[k%len(partial)] += v * table[awqCode(codes[k*codeStride:], n)]
		}
		var total float32
		for _, v := range partial {
			total += v
		}
		sums[n] += total
	}
}
