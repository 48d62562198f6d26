package plan

// Card is what the planner knows of a device.
type Card struct {
	Hopper               bool // has wgmma, clusters and tensor maps
	SMs                  int
	SharedBytesPerBlock  int
	SharedBytesPerSM     int
	MemoryBytesPerSecond float64
	// Clusters[size] fit at once if each CTA has an SM to itself. Clusters cannot reach across groups of SMs, so an
	// H100's 132 SMs hold only 30 clusters of 4.
	Clusters [MaxSplit + 1]int
	Whole    *Card // if this is only a part, as in a green context
}

func described(sms, sharedKiB int, bytesPerSecond float64) *Card {
	return &Card{
		SMs: sms, MemoryBytesPerSecond: bytesPerSecond, Clusters: [MaxSplit + 1]int{1: sms},
		SharedBytesPerSM: sharedKiB << 10, SharedBytesPerBlock: sharedKiB<<10 - reservedSharedBytes,
	}
}

func hopper(bytesPerSecond float64) *Card {
	card := described(132, 228, bytesPerSecond)
	card.Hopper, card.Clusters = true, [...]int{0, 132, 66, 39, 30, 22, 17, 15, 15}
	return card
}

// Cards can be planned for in their absence. Tests compile their plans, and run them on whichever card there is.
var Cards = map[string]*Card{
	"H100":   hopper(3.35e12),
	"H200":   hopper(4.8e12),
	"sm_80":  described(108, 164, 2.0e12), // A100
	"sm_86":  described(82, 100, 0.94e12), // RTX 3090
	"sm_89":  described(128, 100, 1.0e12), // RTX 4090
	"sm_100": described(148, 228, 8.0e12), // B200
	"sm_120": described(170, 100, 1.8e12), // RTX 5090
}
