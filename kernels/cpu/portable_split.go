package cpu

import (
	"encoding/binary"
	"math"

	"aiter_go/quant"
)

// eachWhole calls do with every value times its block's factor. Those that are no whole numbers up to limit become 0,
// and set their bit of strayBits.
func (f portableFormat) eachWhole(strayBits []byte, values, factors []float32, limit float32, blocks int,
	do func(block, k int, whole int32)) {
	clear(strayBits[:blocks*int(f)/8])
	for k, v := range values[:blocks*int(f)] {
		scaled := float64(v * factors[k/int(f)])
		if scaled != math.Trunc(scaled) || math.Abs(scaled) > float64(limit) {
			scaled = 0
			strayBits[k/8] |= 1 << (k % 8)
		}
		do(k/int(f), k%int(f), int32(scaled))
	}
}

// splitDigits fills the bytes of three rows of intBlocks with the signed digits of whole numbers, the least first.
func (f portableFormat) splitDigits(dst []byte, digitStride int,
	strayBits []byte, values, factors []float32, limit float32, blocks int) {
	f.eachWhole(strayBits, values, factors, limit, blocks, func(block, k int, whole int32) {
		for digit := range maxDigits {
			intBlockAt(dst[digit*digitStride:], block, int(f))[intOrder(k)] = byte(whole)
			whole = (whole - int32(int8(whole))) >> digitBits
		}
	})
}

// splitInt16 fills the numbers of int16Blocks.
func (f portableFormat) splitInt16(dst, strayBits []byte, values, factors []float32, limit float32, blocks int) {
	f.eachWhole(strayBits, values, factors, limit, blocks, func(block, k int, whole int32) {
		view[int16](dst[block*(2*int(f)+int16BlockTrailer):])[int16Order(k)] = int16(whole)
	})
}

// digitDirect adds the product of a vector of rows and one row of two or three digits, whose first has the units, to
// sums. It leaves the codes in words, as [k / 8][row].
func (f portableFormat) digitDirect(sums []float32, words []uint32, x []byte, xStride, digits int,
	scales []float32, codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	eachWord(codes, rowStride, pieceStride, pieces, func(word, row int, eight uint32) {
		words[word*portableLanes+row] = eight
	})
	for block := range pieces * pieceDepth / int(f) {
		for n, scale := range scales[block*portablePanel:][:portableLanes] {
			var dot int64
			for k := range int(f) {
				w := doubledE2M1[words[(block*int(f)+k)/8*portableLanes+n]>>(k%8*4)&15]
				for digit := range digits {
					dot += int64(w) * int64(int8(intBlockAt(x[digit*xStride:], block, int(f))[intOrder(k)])) << (digitBits * digit)
				}
			}
			sums[n] += float32(dot) * (scale * intBlockAt(x, block, int(f)).halfUnit())
		}
	}
}

// addCodeStrays adds the products of strays and the words that digitDirect left, doubled, to sums.
func addCodeStrays(sums []float32, words []uint32, scales []float32, strays []byte, count int) {
	for _, s := range view[stray](strays)[:count] {
		for n, eight := range words[s.weights:][:portableLanes] {
			sums[n] += float32(doubledE2M1[eight>>s.selector&15]) * scales[int(s.scales)+n] * s.value
		}
	}
}

// int16Index returns where a weight lies in a panel of int16: [k / 2][row of the panel][k % 2], with k in int16Order.
func int16Index(k, row int) int { return (int16Order(k)/2*portablePanel+row)*2 + int16Order(k)%2 }

// decodeInt16 fills one side of a panel of int16 with a vector of rows, doubled.
func decodeInt16(tile, codes []byte, rowStride, pieceStride, pieces int, _ uintptr) {
	eachWord(codes, rowStride, pieceStride, pieces, func(word, row int, eight uint32) {
		for i := range 8 {
			view[int16](tile)[int16Index(8*word+i, row)] = int16(doubledE2M1[eight>>(4*i)&15])
		}
	})
}

// awqDecodeInt16 sets powers to the leading bit of each of a chunk's scales, but at least the least normal number. It
// fills four panels of int16 with the weights, rounded to bfloat16, in units of 2^-awqMantissaBits of those.
func awqDecodeInt16(tile []byte, panelBytes int, powers []float32,
	codes []byte, codeStride int, zeros []byte, _ int, scales []float32, depth int) {
	const rounder = 1 << 16
	for n, scale := range scales[:portableChunk] {
		powers[n] = max(math.Float32frombits(math.Float32bits(scale)&infinityBits), 0x1p-126)
	}
	eachAWQStep(codes, codeStride, zeros, depth, func(k, n int, steps int32) {
		w := float32(steps) * (scales[n] / powers[n] * (1 << awqMantissaBits))
		view[int16](tile[n/portablePanel*panelBytes:])[int16Index(k, n%portablePanel)] = int16(float32(w*rounder+w) - w*rounder)
	})
}

// int16Tiled adds the products of rows of int16Blocks and a panel of int16 to sums.
func (f portableFormat) int16Tiled(sums []float32, sumStride int, x []byte, xStride, rows int,
	tile []byte, scales []float32, scaleStride, blocks int, _ uintptr) {
	for m := range rows {
		for block := range blocks {
			b := x[m*xStride+block*(2*int(f)+int16BlockTrailer):]
			unit := math.Float32frombits(binary.LittleEndian.Uint32(b[2*f:]))
			for n, scale := range scales[block*scaleStride:][:portablePanel] {
				var dot int32
				for k := range int(f) {
					dot += int32(view[int16](b)[int16Order(k)]) * int32(view[int16](tile)[int16Index(block*int(f)+k, n)])
				}
				if f == quant.MXBlock {
					sums[m*sumStride+n] += float32(dot) * (scale * unit)
				} else {
					sums[m*sumStride+n] += float32(dot) * unit * scale
				}
			}
		}
	}
}

// addInt16Strays adds the products of strays and a panel of int16 to their rows of sums.
func addInt16Strays(sums []float32, sumStride int, tile []byte, scales []float32, strays []byte, count int) {
	for _, s := range view[stray](strays)[:count] {
		for n, pair := range view[int32](tile)[s.weights:][:portablePanel] {
			sums[int(s.row)*sumStride+n] += float32(int16(pair>>(s.selector>>16*16))) * scales[int(s.scales)+n] * s.value
		}
	}
}
