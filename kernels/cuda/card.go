package cuda

import (
	"slices"

	"aiter_go/gpu"
)

// card is what the planner knows of a device.
type card struct {
	gpu.Limits
	// clusters[size] fit at once if each CTA has an SM to itself. Clusters cannot reach across groups of SMs, so an
	// H100's 132 SMs hold only 30 clusters of 4.
	clusters [maxSplit + 1]int
	whole    *card // if this is only a part, as in a green context
}

var cards memo[*gpu.Device, *card]

func cardOf(device *gpu.Device) (*card, error) {
	return cards.get(device, func() (*card, error) {
		c := withoutClusters(device.Limits)
		whole, err := gpu.Open(device.Ordinal)
		if err == nil && whole.SMs > device.SMs {
			c.whole, err = cardOf(whole)
		}
		if err != nil || !isHopper(c.Limits) {
			return c, err
		}
		kernel, err := device.Load(readKernel.source(struct{}{}), readKernel.name, device.SharedBytesPerBlock)
		for size := 2; size <= maxSplit && err == nil; size++ {
			c.clusters[size], err = kernel.MaxClusters(ctaThreads, size)
			c.clusters[size] = min(c.clusters[size], device.SMs/size)
		}
		return c, err
	})
}

// candidates are the tilings to rank. A part of a card adds in the whole card's order, so that a result does not depend
// on the stream that made it. It cannot if its SMs hold no such cluster, or if their number sets the order.
func (c *card) candidates(p problem) []tiling {
	if c.whole == nil {
		return tilings()
	}
	kept := choose(p, c.whole)
	if kept.relay || c.clusters[kept.split] == 0 {
		return tilings()
	}
	return slices.DeleteFunc(slices.Clone(tilings()), func(t tiling) bool {
		t.ctasInSM = kept.ctasInSM
		return t != kept
	})
}

func withoutClusters(limits gpu.Limits) *card {
	return &card{Limits: limits, clusters: [maxSplit + 1]int{1: limits.SMs}}
}

func describedCard(major, minor, sms, sharedKiB int, bytesPerSecond float64) *card {
	return withoutClusters(gpu.Limits{
		Major: major, Minor: minor, SMs: sms, MemoryBytesPerSecond: bytesPerSecond,
		SharedBytesPerSM: sharedKiB << 10, SharedBytesPerBlock: sharedKiB<<10 - reservedSharedBytes,
	})
}

// otherCards have no wgmma. Tests compile their plans, and run them on whichever card there is.
var otherCards = map[string]*card{
	"sm_80":  describedCard(8, 0, 108, 164, 2.0e12),  // A100
	"sm_86":  describedCard(8, 6, 82, 100, 0.94e12),  // RTX 3090
	"sm_89":  describedCard(8, 9, 128, 100, 1.0e12),  // RTX 4090
	"sm_100": describedCard(10, 0, 148, 228, 8.0e12), // B200
	"sm_120": describedCard(12, 0, 170, 100, 1.8e12), // RTX 5090
}
