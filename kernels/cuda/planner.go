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
	if _, err := fmt.Sscan(text, &t.wgmma, &t.resident, &t.tokens, &t.rowWarps, &t.kWarps, &t.spans, &t.split, &t.ctasInSM, &t.late, &t.prefetch); err != nil {
		return err
	}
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
	t := tiling{wgmma: true, tokens: 128, rowWarps: 8, kWarps: 1, spans: 1, split: 1, ctasInSM: 1, prefetch: 2}
	if p.m <= 64 || p.pieces > 1 {
		t = tiling{wgmma: true, tokens: 16, rowWarps: 4, kWarps: 2, spans: 1, split: 1, ctasInSM: 1, prefetch: 2, resident: p.k <= 1024}
	}
	out, _ := layOut(t, &p, device.Limits)
	return &out, nil
}

func plannedM(m int) int { return m }
