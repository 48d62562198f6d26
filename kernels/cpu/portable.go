package cpu

import (
	"encoding/binary"
	"math"

	"aiter_go/quant"
)

const portableLanes, portablePanel = 8, 16

var portable = instructionSet{
	name: "portable", panel: portablePanel, macsPerNano: 1, floatDirectRows: directRows,
	mx:   portableFormat(quant.MXBlock).kernels(),
	nv:   portableFormat(quant.NVBlock).kernels(),
	bf16: portableHalf(quant.BF16).kernels(),
	f16:  portableHalf(quant.F16).kernels(),

	combine: combine, sigmoidGate: sigmoidGate, addSquares: addSquares, weigh: weigh,
	gather: gather, scalesShuffled: scalesShuffled, decodeBytes: decodeBytes, floatTiled: floatTiled,
	decodeInt16: decodeInt16, addCodeStrays: addCodeStrays, addInt16Strays: addInt16Strays, tryGrids: tryGrids,
	awq: awqKernels{awqExpand, awqDecodeBytes, awqDecodeFloats, awqDecodeInt16, awqIntDirect, awqFloatDirect, awqLookUp},
}

// portableFormat is the number of elements in a block.
type portableFormat int

func (f portableFormat) kernels() blockKernels {
	return blockKernels{
		int(f), f.maxima, f.encode, f.expand, f.roundBlocks, f.splitDigits, f.splitInt16, f.correctBlocks,
		f.scalesGathered, f.decodeFloats, f.intDirect, f.floatDirect, f.digitDirect, f.intTiled, f.int16Tiled,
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

// roundBlocks fills the bytes of intBlocks with values times their block's factor, rounded to even.
func (f portableFormat) roundBlocks(dst []byte, values, factors []float32, pieces int) {
	for k, v := range values[:pieces*pieceDepth] {
		rounded := math.RoundToEven(float64(v * factors[k/int(f)]))
		intBlockAt(dst, k/int(f), int(f))[intOrder(k%int(f))] = byte(int8(rounded))
	}
}

// correctBlocks sets the corrections of intBlocks.
func (f portableFormat) correctBlocks(x []byte, blocks int) {
	for block := range blocks {
		b, sum := intBlockAt(x, block, int(f)), int32(0)
		for _, v := range b[:f] {
			sum += int32(int8(v))
		}
		binary.LittleEndian.PutUint32(b[f:], uint32(-weightOffset*sum))
	}
}

// gather transposes the 32-bit words of eight rows, which lie in 16-byte pieces.
func gather(dst []byte, dstStride, dstStep int, src []byte, rowStride, pieceStride, pieces int) {
	for row := range gatherRows {
		for word := range 4 * pieces {
			from, to := row*rowStride+word/4*pieceStride+word%4*4, word/4*dstStep+word%4*dstStride+4*row
			binary.LittleEndian.PutUint32(dst[to:], binary.LittleEndian.Uint32(src[from:]))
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

// combine scales sums and adds the bias. In every kernel, count is a multiple of 16.
func combine(sums, bias []float32, global, alpha, beta float32, count int) {
	for i, sum := range sums[:count] {
		sums[i] = float32(float64(sum*global*alpha) + float64(beta)*float64(bias[i]))
	}
}

// sigmoidGate is g * sigmoid(linear * g + cubic * g^3) * (u + upOffset), after clamping as a quant.Gate does.
// The vector kernels are within a few units of float32's last place. dst may be either input.
func sigmoidGate(dst, gates, ups []float32, limit, linear, cubic, upOffset float32, count int) {
	for i := range count {
		g, u := float64(min(gates[i], limit)), float64(min(max(ups[i], -limit), limit))
		dst[i] = float32(g / (1 + math.Exp(-g*(float64(cubic)*g*g+float64(linear)))) * (u + float64(upOffset)))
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
