package cpu

import (
	"encoding/binary"
	"math"

	"aiter_go/quant"
)

const portableLanes, portablePanel = 8, 16

var portable = instructionSet{
	name: "portable", panel: portablePanel, macsPerNano: 1,
	mx:   portableFormat(quant.MXBlock).kernels(),
	nv:   portableFormat(quant.NVBlock).kernels(),
	bf16: portableHalf(quant.BF16).kernels(),
	f16:  portableHalf(quant.F16).kernels(),

	combine: combine, addSquares: addSquares, weigh: weigh,
	gather: gather, scalesShuffled: scalesShuffled, tileProduct: tileProduct,
	awqExpand: awqExpand, awqDecode: awqDecode, awqProduct: awqProduct, streamGroup: streamGroup,
	tryGrids: tryGrids,
}

// portableFormat is the number of elements in a block.
type portableFormat int

func (f portableFormat) kernels() blockKernels {
	return blockKernels{
		int(f), f.maxima, f.encode, f.expand, f.scalesGathered, f.decodeTile,
		f.intProduct, f.intPartials, f.floatProduct, f.streamRows,
	}
}

// maxima finds the bits of each block's largest magnitude. NaN counts as larger than infinity.
func (f portableFormat) maxima(dst []uint32, values []float32, blocks int) {
	for block := range blocks {
		var most uint32
		for _, v := range values[block*int(f):][:f] {
			most = max(most, math.Float32bits(v)&^signBit)
		}
		dst[block] = most
	}
}

// encode packs pieces of 32 values. MXFP4 multiplies a block by its factor; NVFP4 divides, and drops the sign of -0.
func (f portableFormat) encode(codes []byte, values, factors []float32, pieces int, _ uintptr) {
	code := func(v, factor float32) byte {
		switch {
		case f == quant.MXBlock:
			return quant.EncodeE2M1(v * factor)
		case v == 0:
			return 0
		default:
			return quant.EncodeE2M1(v / factor)
		}
	}
	for block, factor := range factors[:pieces*pieceDepth/int(f)] {
		for k := block * int(f); k < (block+1)*int(f); k += 2 {
			codes[k/2] = code(values[k], factor) | code(values[k+1], factor)<<4
		}
	}
}

// expand decodes pieces of one row, times their scales and then global.
func (f portableFormat) expand(dst []float32,
	codes []byte, pieceStride int, scales []float32, global float32, pieces int) {
	for block, scale := range scales[:pieces*pieceDepth/int(f)] {
		k := block * int(f)
		for i, pair := range codes[k/pieceDepth*pieceStride+k%pieceDepth/2:][:f/2] {
			dst[k+2*i], dst[k+2*i+1] = e2m1Values[pair&15]*scale*global, e2m1Values[pair>>4]*scale*global
		}
	}
}

// gather transposes the 32-bit words of eight rows, which lie in 16-byte pieces.
// The products take codes in this form, [word][row of the panel].
func gather(dst []byte, dstStride int, src []byte, rowStride, pieceStride, pieces int) {
	for row := range gatherRows {
		for word := range 4 * pieces {
			from := row*rowStride + word/4*pieceStride + word%4*4
			binary.LittleEndian.PutUint32(dst[word*dstStride+4*row:], binary.LittleEndian.Uint32(src[from:]))
		}
	}
}

// scalesGathered decodes a multiple of 8 blocks of gathered scale bytes to [block][row of the panel].
// The vector kernels may give infinity for NaN.
func (f portableFormat) scalesGathered(dst []float32, src []byte, blocks int, _ uint32, _ uintptr) {
	values := scaleValues(int(f))
	for i := range blocks * portablePanel {
		block, row := i/portablePanel, i%portablePanel
		dst[i] = values[src[(block/4*portablePanel+row)*4+block%4]]
	}
}

// scalesShuffled does the same for tiles of e8m0_shuffle, leaving out their first skip * 16 rows.
func scalesShuffled(dst []float32, src []byte, blocks int, skip uint32, _ uintptr) {
	for i := range blocks * portablePanel {
		dst[i] = e8m0Values[src[quant.ShuffledScaleIndex(int(skip)*16+i%portablePanel, i/portablePanel, blocks)]]
	}
}

// panelWord returns eight codes of one row of a gathered panel.
func panelWord(codes []byte, word, row int) uint32 {
	return binary.LittleEndian.Uint32(codes[(word*portablePanel+row)*4:])
}

// decodeTile decodes a panel to [k][row of the panel].
func (f portableFormat) decodeTile(tile []float32, codes []byte, scales []float32, blocks int, _ uintptr) {
	for word := range blocks * int(f) / 8 {
		for n, scale := range scales[word*8/int(f)*portablePanel:][:portablePanel] {
			eight := panelWord(codes, word, n)
			for i := range 8 {
				tile[(8*word+i)*portablePanel+n] = e2m1Values[eight>>(4*i)&15] * scale
			}
		}
	}
}

// intProduct adds the products of rows of intBlocks and a panel to sums.
func (f portableFormat) intProduct(sums []float32, sumStride int, x []byte, xStride, rows int,
	codes []byte, scales []float32, blocks int, _ uintptr) {
	for m := range rows {
		for block := range blocks {
			xs := intBlockAt(x[m*xStride:], block, int(f))
			for n, scale := range scales[block*portablePanel:][:portablePanel] {
				var dot int32
				for word := range int(f) / 8 {
					w, v := panelWord(codes, block*int(f)/8+word, n), (*[8]byte)(xs[8*word:])
					term := func(k int) int32 { return int32(doubledE2M1[w>>(4*k)&15]) * int32(int8(v[intOrder(k)])) }
					dot += term(0) + term(1) + term(2) + term(3) + term(4) + term(5) + term(6) + term(7)
				}
				sums[m*sumStride+n] += float32(dot) * (scale * xs.halfUnit())
			}
		}
	}
}

// intPartials does the same for one row, but adds block b to sums[b%lanes*panel:], where a panel has 2 * lanes rows.
func (f portableFormat) intPartials(sums []float32, _ int, x []byte, _, _ int,
	codes []byte, scales []float32, blocks int, _ uintptr) {
	for b := range blocks {
		at := b * portablePanel
		f.intProduct(sums[b%portableLanes*portablePanel:], 0, intBlockAt(x, b, int(f)), 0, 1,
			codes[at*int(f)/2:], scales[at:], 1, 0)
	}
}

// streamedDot returns the product of one block of streamedRows with a block of weights.
func streamedDot(x []byte, plane, block int, codes []byte, scale float32) float32 {
	var dot int32
	for i, pair := range codes {
		even, odd := int8(x[block*len(codes)+i]), int8(x[plane+block*len(codes)+i])
		dot += int32(doubledE2M1[pair&15])*int32(even) + int32(doubledE2M1[pair>>4])*int32(odd)
	}
	return float32(dot) * (scale * view[float32](x[3*plane:])[block])
}

// streamRows sets sums to the products of one of streamedRows and plain rows. The lanes must divide blocks.
func (f portableFormat) streamRows(sums []float32, x []byte, plane int,
	codes []byte, codeStride int, scales []byte, scaleStride, rows, blocks int) {
	values := scaleValues(int(f))
	for n := range rows {
		var p [portableLanes]float32
		for block, scale := range scales[n*scaleStride:][:blocks] {
			pairs := codes[n*codeStride+block*int(f)/2:][:f/2]
			p[block%portableLanes] += streamedDot(x, plane, block, pairs, values[scale])
		}
		sums[n] = ((p[0] + p[4]) + (p[2] + p[6])) + ((p[1] + p[5]) + (p[3] + p[7]))
	}
}

// streamGroup is intPartials for one of streamedRows, from block first on, and 16 shuffled rows of MXFP4.
func streamGroup(sums []float32, x []byte, plane, first int, codes []byte, scales []float32, blocks int) {
	for i, piece := range view[[quant.PieceBytes]byte](codes)[:blocks*quant.WeightGroupRows] {
		block, n := i/quant.WeightGroupRows, i%quant.WeightGroupRows
		scale := scales[block*portablePanel+n]
		sums[block%portableLanes*portablePanel+n] += streamedDot(x, plane, first+block, piece[:], scale)
	}
}

// floatProduct adds the products of rows of float32 and a panel to sums.
func (f portableFormat) floatProduct(sums []float32, sumStride int, x []byte, xStride, rows int,
	codes []byte, scales []float32, blocks int, _ uintptr) {
	for m := range rows {
		xs := view[float32](x[m*xStride:])
		for block := range blocks {
			for n, scale := range scales[block*portablePanel:][:portablePanel] {
				var dot float32
				for word := block * int(f) / 8; word < (block+1)*int(f)/8; word++ {
					w, v := panelWord(codes, word, n), (*[8]float32)(xs[8*word:])
					term := func(k int) float32 { return e2m1Values[w>>(4*k)&15] * v[k] }
					dot += (term(0) + term(1) + term(2) + term(3)) + (term(4) + term(5) + term(6) + term(7))
				}
				sums[m*sumStride+n] += dot * scale
			}
		}
	}
}

// tileProduct adds the products of rows of float32 and a decoded panel to sums.
func tileProduct(sums []float32, sumStride int, x []byte, xStride, rows int, tile []float32, depth int) {
	for m := range rows {
		for n := 0; n < portablePanel; n += 4 {
			var a, b, c, d float32
			for k, v := range view[float32](x[m*xStride:])[:depth] {
				w := (*[4]float32)(tile[k*portablePanel+n:])
				a, b, c, d = a+v*w[0], b+v*w[1], c+v*w[2], d+v*w[3]
			}
			to := sums[m*sumStride+n:]
			to[0], to[1], to[2], to[3] = to[0]+a, to[1]+b, to[2]+c, to[3]+d
		}
	}
}

// combine scales sums and adds the bias. In every kernel, count is a multiple of 16.
func combine(sums, bias []float32, global, alpha, beta float32, count int) {
	for i, sum := range sums[:count] {
		sums[i] = float32(float64(sum*global*alpha) + float64(beta)*float64(bias[i]))
	}
}

// addSquares adds the square of value i to sum i % 16.
func addSquares(sums []float64, values []float32, count int) {
	for i, v := range values[:count] {
		sums[i%vectorFloats] += float64(v) * float64(v)
	}
}

func weigh(values, weights []float32, factor float32, count int) {
	for i, weight := range weights[:count] {
		values[i] = values[i] * factor * weight
	}
}

type portableHalf quant.DType

func (h portableHalf) kernels() halfKernels { return halfKernels{h.widen, h.narrow} }

func (h portableHalf) widen(dst []float32, src []byte, count int) {
	row := quant.NewMatrix(src, quant.DType(h), 1, count)
	for i := range count {
		dst[i] = row.Float(0, i)
	}
}

// narrow rounds to nearest, ties to even. A NaN must be quiet, or have come from this type.
func (h portableHalf) narrow(dst []byte, src []float32, count int) {
	row := quant.NewMatrix(dst, quant.DType(h), 1, count)
	for i, v := range src[:count] {
		row.SetFloat(0, i, float64(v))
	}
}

func awqWeight(words []byte, n int, zeros, scales []float32) float32 {
	code := binary.LittleEndian.Uint32(words[n/quant.AWQColumns*4:]) >> quant.AWQShift(n) & 15
	return (float32(code) - zeros[n]) * scales[n]
}

// shorten rounds away the low log2(rounder) bits of a weight, ties to even. Its product with rounder is exact, so it
// does not matter whether the compiler fuses that.
func shorten(w, rounder float32) float32 { return float32(w*rounder+w) - w*rounder }

// awqExpand decodes, without rounding, depth rows of AWQ words that share their zero points and scales.
func awqExpand(dst []float32, rowStride, panelStride int,
	codes []byte, codeStride int, zeros, scales []float32, _ float32, depth, panels int) {
	for k := range depth {
		for n := range panels * portablePanel {
			at := k*rowStride + n/portablePanel*panelStride + n%portablePanel
			dst[at] = awqWeight(codes[k*codeStride:], n, zeros, scales)
		}
	}
}

// awqDecode also shortens the weights.
func awqDecode(dst []float32, rowStride, panelStride int,
	codes []byte, codeStride int, zeros, scales []float32, rounder float32, depth, panels int) {
	awqExpand(dst, rowStride, panelStride, codes, codeStride, zeros, scales, 0, depth, panels)
	for i := range depth * panels {
		weights := dst[i/panels*rowStride+i%panels*panelStride:][:portablePanel]
		for n, w := range weights {
			weights[n] = shorten(w, rounder)
		}
	}
}

// awqProduct adds the product of x and such rows to sums.
func awqProduct(sums, x []float32,
	codes []byte, codeStride int, zeros, scales []float32, rounder float32, depth, panels int) {
	for k, v := range x[:depth] {
		for n := range panels * portablePanel {
			sums[n] += v * shorten(awqWeight(codes[k*codeStride:], n, zeros, scales), rounder)
		}
	}
}
