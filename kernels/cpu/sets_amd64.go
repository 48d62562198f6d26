package cpu

//go:generate go run -C _asm . -set avx2 -out ../avx2_amd64.s -stubs ../avx2_amd64.go -pkg cpu
//go:generate go run -C _asm . -set avx512 -out ../avx512_amd64.s -stubs ../avx512_amd64.go -pkg cpu

import (
	"encoding/binary"
	"math"
	"runtime"

	"golang.org/x/sys/cpu"

	"aiter_go/quant"
)

func vectorSets() (sets []*instructionSet) {
	// Package cpu does not report F16C, which every processor with AVX2 and FMA has.
	x := &cpu.X86
	if !x.HasAVX2 || !x.HasFMA {
		return nil
	}
	if !x.HasAVX512F || !x.HasAVX512BW || !x.HasAVX512DQ || !x.HasAVX512VL || !x.HasAVX512VNNI {
		return []*instructionSet{&avx2}
	}
	if x.HasAMXTile && x.HasAMXBF16 && tilesPermitted() {
		sets = append(sets, withPairs("amx", pairKernels{
			leastRows: 2, leastIntRows: 8, invariant: true,
			take: takeTilesAVX512, release: releaseTilesAVX512, product: tileProductAVX512,
		}))
	}
	dots := withPairs("avx512-bf16", pairKernels{leastRows: 12, leastIntRows: math.MaxInt, product: pairProductAVX512})
	// On an Emerald Rapids, a dot product of bfloat16 pairs takes as long as four multiply-adds of float32.
	switch intel := vendor() == binary.LittleEndian.Uint32([]byte("GenuineIntel")); {
	case !x.HasAVX512BF16:
		return append(sets, &avx512, &avx2)
	case intel:
		return append(sets, &avx512, &avx2, dots)
	default:
		return append(sets, dots, &avx512, &avx2)
	}
}

// withPairs returns AVX-512 with a product of pairs.
func withPairs(name string, pairs pairKernels) *instructionSet {
	pairs.order, pairs.decodeAWQ = orderPairsAVX512, awqDecodePairsAVX512
	pairs.decodeMX, pairs.decodeNV = decodePairsMXAVX512, decodePairsNVAVX512
	pairs.decodeShuffled, pairs.prefetch = decodePairsShuffledAVX512, prefetchAVX512
	set := avx512
	set.name, set.pairs = name, &pairs
	return &set
}

var avx2 = instructionSet{
	name: "avx2", panel: 16, macsPerNano: 40, floatDirectRows: 2, splits: true,
	mx: blockKernels{
		block: quant.MXBlock, maxima: maximaMXAVX2, encode: encodeMXAVX2, expand: expandMXAVX2,
		roundBlocks: roundBlocksMXAVX2, correctBlocks: correctBlocksMXAVX2,
		splitDigits: splitDigitsMXAVX2, splitInt16: splitInt16MXAVX2,
		scalesGathered: scalesE8M0AVX2, decodeFloats: decodeFloatsMXAVX2,
		intDirect: intDirectMXAVX2, floatDirect: floatDirectMXAVX2, intTiled: intTiledMXAVX2,
		digitDirect: digitDirectMXAVX2, int16Tiled: int16TiledMXAVX2,
	},
	nv: blockKernels{
		block: quant.NVBlock, maxima: maximaNVAVX2, encode: encodeNVAVX2, expand: expandNVAVX2,
		roundBlocks: roundBlocksNVAVX2, correctBlocks: correctBlocksNVAVX2,
		splitDigits: splitDigitsNVAVX2, splitInt16: splitInt16NVAVX2,
		scalesGathered: scalesE4M3AVX2, decodeFloats: decodeFloatsNVAVX2,
		intDirect: intDirectNVAVX2, floatDirect: floatDirectNVAVX2, intTiled: intTiledNVAVX2,
		digitDirect: digitDirectNVAVX2, int16Tiled: int16TiledNVAVX2,
	},
	bf16:    halfKernels{widenBF16AVX2, narrowBF16AVX2},
	f16:     halfKernels{widenF16AVX2, narrowF16AVX2},
	combine: combineAVX2, sigmoidGate: sigmoidGateAVX2, addSquares: addSquaresAVX2, weigh: weighAVX2,
	gather: gatherAVX2, scalesShuffled: scalesShuffledAVX2,
	decodeBytes: decodeBytesAVX2, floatTiled: floatTiledAVX2, tryGrids: tryGridsAVX2,
	decodeInt16: decodeInt16AVX2, addCodeStrays: addCodeStraysAVX2, addInt16Strays: addInt16StraysAVX2,
	awq: awqKernels{
		expand: awqExpandAVX2, decodeBytes: awqDecodeBytesAVX2, decodeFloats: awqDecodeFloatsAVX2,
		decodeInt16: awqDecodeInt16AVX2, intDirect: awqIntDirectAVX2, floatDirect: awqFloatDirectAVX2,
	},
}

var avx512 = instructionSet{
	name: "avx512", panel: 32, macsPerNano: 60, floatDirectRows: 4, splits: true,
	mx: blockKernels{
		block: quant.MXBlock, maxima: maximaMXAVX512, encode: encodeMXAVX512, expand: expandMXAVX512,
		roundBlocks: roundBlocksMXAVX2, correctBlocks: correctBlocksMXAVX512,
		splitDigits: splitDigitsMXAVX2, splitInt16: splitInt16MXAVX2,
		scalesGathered: scalesE8M0AVX512, decodeFloats: decodeFloatsMXAVX512,
		intDirect: intDirectMXAVX512, floatDirect: floatDirectMXAVX512, intTiled: intTiledMXAVX512,
		digitDirect: digitDirectMXAVX512, int16Tiled: int16TiledMXAVX512,
	},
	nv: blockKernels{
		block: quant.NVBlock, maxima: maximaNVAVX512, encode: encodeNVAVX512, expand: expandNVAVX512,
		roundBlocks: roundBlocksNVAVX2, correctBlocks: correctBlocksNVAVX512,
		splitDigits: splitDigitsNVAVX2, splitInt16: splitInt16NVAVX2,
		scalesGathered: scalesE4M3AVX512, decodeFloats: decodeFloatsNVAVX512,
		intDirect: intDirectNVAVX512, floatDirect: floatDirectNVAVX512, intTiled: intTiledNVAVX512,
		digitDirect: digitDirectNVAVX512, int16Tiled: int16TiledNVAVX512,
	},
	bf16:    halfKernels{widenBF16AVX512, narrowBF16AVX512},
	f16:     halfKernels{widenF16AVX512, narrowF16AVX512},
	combine: combineAVX512, sigmoidGate: sigmoidGateAVX512, addSquares: addSquaresAVX512, weigh: weighAVX512,
	gather: gatherAVX2, scalesShuffled: scalesShuffledAVX512,
	decodeBytes: decodeBytesAVX512, floatTiled: floatTiledAVX512, tryGrids: tryGridsAVX512,
	decodeInt16: decodeInt16AVX512, addCodeStrays: addCodeStraysAVX512, addInt16Strays: addInt16StraysAVX512,
	awq: awqKernels{
		expand: awqExpandAVX512, decodeBytes: awqDecodeBytesAVX512, decodeFloats: awqDecodeFloatsAVX512,
		decodeInt16: awqDecodeInt16AVX512, intDirect: awqIntDirectAVX512, floatDirect: awqFloatDirectAVX512,
		lookUp: awqLookUpAVX512,
	},
}

// standardFloats keeps the goroutine on its thread, and makes that keep subnormals until restoreFloats.
// torch.set_flush_denormal changes this on some threads only, and the scale 2^-127 is a subnormal.
func standardFloats() (previous uint32) {
	const standard = 0x1F80
	runtime.LockOSThread()
	previous = floatControl()
	setFloatControl(standard)
	return previous
}

func restoreFloats(previous uint32) {
	setFloatControl(previous)
	runtime.UnlockOSThread()
}
