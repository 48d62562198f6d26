package cuda

import "aiter_go/gpu"

// card is what the planner knows of a device.
type card struct {
	gpu.Limits
	// clusters[size] fit at once if each CTA has an SM to itself. Clusters cannot reach across groups of SMs, so an
	// H100's 132 SMs hold only 30 clusters of 4.
	clusters [maxSplit + 1]int
}

var cards memo[*gpu.Device, *card]

func cardOf(device *gpu.Device) (*card, error) {
	return cards.get(device, func() (*card, error) {
		c := withoutClusters(device.Limits)
		if !isHopper(c.Limits) {
			return c, nil
		}
		kernel, err := device.Load(readKernel.source(struct{}{}), readKernel.name, device.SharedBytesPerBlock)
		for size := 2; size <= maxSplit && err == nil; size++ {
			c.clusters[size], err = kernel.MaxClusters(ctaThreads, size)
		}
		return c, err
	})
}

func withoutClusters(limits gpu.Limits) *card {
	return &card{limits, [maxSplit + 1]int{1: limits.SMs}}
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
