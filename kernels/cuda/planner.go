package cuda

import (
	"errors"
	"fmt"
	"sync/atomic"

	"aiter_go/gpu"
)

var forced atomic.Pointer[tiling]

// Force makes every tensor-core GEMM use one tiling.
func Force(text string) error {
	if text == "" {
		forced.Store(nil)
		return nil
	}
	var t tiling
	var instruction, source string
	if _, err := fmt.Sscanf(text, tilingFormat, &instruction, &source, &t.tokens, &t.rowWarps, &t.kWarps, &t.split, &t.ctasInSM, &t.prefetch); err != nil {
		return err
	}
	t.rowWarps /= 32
	t.wgmma, t.fp8, t.resident = instruction != "mma", instruction == "wgmma-fp8", source == "resident"
	forced.Store(&t)
	return nil
}

func planFor(device *gpu.Device, p problem) (*plan, error) {
	if t := forced.Load(); t != nil {
		out, ok := layOut(*t, &p, device.Limits)
		if !ok {
			return nil, errors.New("the forced tiling does not fit")
		}
		return &out, nil
	}
	t := tiling{wgmma: true, tokens: 128, rowWarps: 8, kWarps: 1, split: 1, ctasInSM: 1, prefetch: 16}
	if p.m <= 64 || p.pieces > 1 {
		t = tiling{wgmma: true, tokens: 16, rowWarps: 4, kWarps: 2, split: 1, ctasInSM: 1, prefetch: 16, resident: p.k <= 1024}
	}
	out, _ := layOut(t, &p, device.Limits)
	return &out, nil
}

var clusterCounts memo[*gpu.Device, [9]int]

// clustersOf counts the clusters of each size that fit a card at once, when each CTA has an SM to itself.
func clustersOf(device *gpu.Device) ([9]int, error) {
	return clusterCounts.get(device, func() (counts [9]int, err error) {
		kernel, err := device.Load(readKernel.source(struct{}{}), readKernel.name, device.SharedBytesPerBlock)
		for size := 1; size < len(counts) && err == nil; size++ {
			counts[size], err = kernel.MaxClusters(ctaThreads, size)
		}
		return counts, err
	})
}

func plannedM(m int) int { return m }
