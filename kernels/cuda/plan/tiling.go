package plan

import (
	"fmt"
	"sync"

	"aiter_go/quant"
)

// These are asserted in the kernel.
const (
	Span       = 128 // consecutive k that a warp multiplies in one go
	Producers  = 128 // threads
	MaxBuffers = 8
	PanelSpans = 4 // see overlap.cuh
)

const (
	// MaxSplit is the largest cluster.
	MaxSplit      = 8
	registersInSM = 65536
)

// Tiling holds the free choices of a plan: see gemm.cu.
type Tiling struct {
	WGMMA, FP8, Resident bool
	InOrder              bool // the consumers bring FP4 codes into X's order of k, so that X needs no pre-pass
	Tokens, RowWarps     int
	LaneRows, CTAsInSM   int
	Partition
}

// Partition says how K is shared out, and so fixes the order of each sum.
type Partition struct {
	KWarps, Split int
	StreamK       bool
}

// Rows of W in a tile.
func (t *Tiling) Rows() int { return 8 * t.LaneRows * t.RowWarps }

// Threads in a CTA.
func (t *Tiling) Threads() int { return Producers + t.consumers() }

func (t *Tiling) sums() int      { return max(t.Tokens, 8) * t.LaneRows / 4 } // of a consumer
func (t *Tiling) consumers() int { return 32 * t.RowWarps * t.KWarps }

// Persistent CTAs loop over tiles: see scheduler.cuh.
func (t *Tiling) Persistent() bool { return t.KWarps*t.Split == 1 && !t.Resident }

// MayUseTMA says that the tiling suits tensor maps, whose boxes hold up to 256 rows: see tma_producer.cuh.
func (t *Tiling) MayUseTMA() bool { return t.WGMMA && !t.Resident && t.KWarps == 1 && t.Rows() <= 256 }

// promotedInRegisters is as many vectors as fit beside the sums: see promotion.cuh.
func (t *Tiling) promotedInRegisters() int {
	switch {
	case !t.FP8 || t.RowWarps > 8:
		return 0
	case t.StreamK || t.Split > 1:
		return 8
	default:
		return min(t.sums()/8, 12)
	}
}

func (t Tiling) String() string {
	instruction, source := "mma", "prepared"
	if t.FP8 {
		instruction = "wgmma-fp8"
	} else if t.WGMMA {
		instruction = "wgmma"
	}
	if t.Resident {
		source = "resident"
	} else if t.StreamK {
		source = "stream-k"
	} else if t.InOrder {
		source = "in-order"
	}
	return fmt.Sprintf("%s %s tile=%dx%d warps=%dx%d split=%d persm=%d",
		instruction, source, t.Tokens, t.Rows(), t.RowWarps, t.KWarps, t.Split, t.CTAsInSM)
}

// LaunchRegisters is what each thread gets at launch. Each of an SM's four schedulers has a quarter of the registers.
func (t *Tiling) LaunchRegisters() int {
	return min(registersInSM/quant.RoundUp(t.Threads()*t.CTAsInSM, 128)/8*8, 248)
}

// neededRegisters keeps a consumer from spilling: the sums, mma's activations, and room to decode.
func (t *Tiling) neededRegisters() int {
	if t.WGMMA {
		return t.sums() + 48 + 8*t.LaneRows + t.Tokens/64*2*t.LaneRows
	}
	return max(2*t.Tokens+48, 72)
}

// registers says what the producers keep and the consumers get, where Hopper must move registers between them.
func (t *Tiling) registers() (producer, consumer int) {
	wanted := t.neededRegisters()
	if t.WGMMA {
		// The assembler likes to keep a whole span decoded.
		wanted = t.sums() + 32 + 20*t.LaneRows + 4*t.promotedInRegisters()
	}
	if t.LaunchRegisters() >= wanted {
		return 0, 0
	}
	for _, producer = range []int{56, 40} {
		consumer = min((t.LaunchRegisters()*t.Threads()-producer*Producers)/t.consumers()/8*8, 248)
		if consumer >= wanted {
			break
		}
	}
	return producer, consumer
}

// sensible leaves out what cannot work, and what never came near winning in sweeps on an H100.
func (t *Tiling) sensible() bool {
	_, moved := t.registers()
	switch {
	case t.WGMMA && t.RowWarps%4 != 0,
		moved > 0 && moved < t.neededRegisters(),
		// Here the assembler wants more registers than there are, and serialises the wgmma.
		t.WGMMA && (t.Tokens == 64 && t.Rows() == 384 || t.Rows() == 256 && t.KWarps == 2),
		t.LaneRows == 2 && (t.CTAsInSM > 1 || t.KWarps > 1 && t.Tokens > 64 || t.RowWarps == 4 && t.Tokens > 128),
		t.CTAsInSM > 1 && t.consumers() > 256,
		t.Resident && (t.Tokens > 32 || t.StreamK),
		t.Tokens == 1 && !t.Resident,
		t.StreamK && (t.Tokens < 48 || t.WGMMA && (t.Tokens < 128 || t.Rows() != 128) || !t.Persistent()),
		t.FP8 && (t.CTAsInSM > 1 || t.KWarps > 1),
		// Only wide tiles of tokens leave the issue slots that reordering takes.
		t.InOrder && (t.Tokens < 144 || t.RowWarps != 8 || t.FP8 || t.StreamK):
		return false
	}
	return true
}

// outdone are the kinds that the planner next to never chose among 9,000 random problems, and that won no timing.
func (t *Tiling) outdone() bool {
	paired := t.CTAsInSM > 1
	if t.WGMMA {
		return t.LaneRows == 4 && (t.Rows()*t.KWarps == 128 && !paired || t.Resident && (t.Tokens == 16 || t.RowWarps != 8) ||
			t.KWarps > 2 || t.KWarps > 1 && (t.Tokens == 128 || t.Resident))
	}
	return t.Tokens == 48 && (paired || t.RowWarps == 12) || t.Tokens == 32 && t.RowWarps == 1 && (paired || t.Resident) ||
		t.Tokens == 16 && t.Resident && (paired || t.consumers() == 512 && t.RowWarps < 8)
}

// Tilings lists all that the planner chooses from.
var Tilings = sync.OnceValue(func() (all []Tiling) {
	instructions := []struct {
		wgmma, fp8 bool
		laneRows   int
		tokens     []int
	}{
		{false, false, 4, []int{1, 8, 16, 32, 48}},
		{true, false, 4, []int{16, 32, 48, 64, 96, 128}},
		{true, false, 2, []int{16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256}},
		{true, true, 2, []int{128, 256}},
	}
	warps := [][2]int{{1, 4}, {1, 8}, {2, 2}, {2, 4}, {2, 8}, {4, 1}, {4, 2}, {4, 4}, {8, 1}, {8, 2}, {12, 1}}
	for _, instruction := range instructions {
		for _, tokens := range instruction.tokens {
			for _, w := range warps {
				for _, split := range []int{1, 2, 3, 4, 6, MaxSplit} {
					for options := range 16 {
						t := Tiling{
							WGMMA: instruction.wgmma, FP8: instruction.fp8, Resident: options&2 != 0, InOrder: options&8 != 0,
							Tokens: tokens, RowWarps: w[0], LaneRows: instruction.laneRows, CTAsInSM: 1 + options&1,
							Partition: Partition{KWarps: w[1], Split: split, StreamK: options&4 != 0},
						}
						if t.sensible() && !t.outdone() {
							all = append(all, t)
						}
					}
				}
			}
		}
	}
	return all
})

var tilingsByName = sync.OnceValue(func() map[string]Tiling {
	byName := map[string]Tiling{}
	for _, t := range Tilings() {
		byName[t.String()] = t
	}
	return byName
})

// Named returns the tiling whose String is name.
func Named(name string) (Tiling, error) {
	t, known := tilingsByName()[name]
	if !known {
		return t, fmt.Errorf("%q is not a tiling", name)
	}
	return t, nil
}
