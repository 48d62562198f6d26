package cuda

import (
	"cmp"
	"sync/atomic"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/memo"
	"aiter_go/kernels/cuda/plan"
)

var cards memo.Map[*gpu.Device, *plan.Card]

// cardOf describes a device to the planner.
func cardOf(device *gpu.Device) (*plan.Card, error) {
	return cards.Get(device, func() (*plan.Card, error) {
		card := &plan.Card{
			Hopper: device.Major == 9, SMs: device.SMs, MemoryBytesPerSecond: device.MemoryBytesPerSecond,
			SharedBytesPerBlock: device.SharedBytesPerBlock, SharedBytesPerSM: device.SharedBytesPerSM,
		}
		card.Clusters[1] = device.SMs
		whole, err := gpu.Open(device.Ordinal)
		if err == nil && whole.SMs > device.SMs {
			card.Whole, err = cardOf(whole)
		}
		if err != nil || !card.Hopper {
			return card, err
		}
		kernel, err := device.Load(readKernel.source(struct{}{}), readKernel.name(), device.SharedBytesPerBlock)
		for size := 2; size <= plan.MaxSplit && err == nil; size++ {
			card.Clusters[size], err = kernel.MaxClusters(ctaThreads, size)
			card.Clusters[size] = min(card.Clusters[size], device.SMs/size)
		}
		return card, err
	})
}

var (
	forced   atomic.Pointer[plan.Override]
	unforced plan.Override
)

func overruling() *plan.Override { return cmp.Or(forced.Load(), &unforced) }

// Force overrules the planner for every product on tensor cores in this process: see plan.ParseOverride. The empty
// text lets it choose again.
func Force(text string) error {
	override, err := plan.ParseOverride(text)
	if err == nil {
		forced.Store(&override)
	}
	return err
}

// Tilings names all that the planner chooses from.
func Tilings() (names []string) {
	for _, t := range plan.Tilings() {
		names = append(names, t.String())
	}
	return names
}

// choosePlans is plan.Choose for the host's device.
func choosePlans(host backend.Host, plans []plan.Plan, problems []plan.Problem) (fits bool, err error) {
	if r, ok := host.(*rehearsal); ok {
		return r.override.Choose(plans, problems, r.card, r.invariant)
	}
	device, err := gpu.OpenFor(host.Device(), host.Stream())
	if err != nil {
		return false, err
	}
	card, err := cardOf(device)
	if err != nil {
		return false, err
	}
	return overruling().Choose(plans, problems, card, host.BatchInvariant())
}
