package cuda

import (
	"fmt"
	"sync"

	"aiter_go/quant"
)

const (
	span    = 128 // consecutive k that a warp multiplies in one go
	loaders = 128 // threads

	maxSplit      = 8
	registersInSM = 65536
)

// tiling holds the free choices of a plan: see gemm.cu.
type tiling struct {
	wgmma, fp8, resident, relay     bool
	tokens, rowWarps, kWarps, split int
	laneRows, ctasInSM              int
}

func (t *tiling) rows() int    { return 8 * t.laneRows * t.rowWarps }
func (t *tiling) sums() int    { return max(t.tokens, 8) * t.laneRows / 4 } // of a worker
func (t *tiling) workers() int { return 32 * t.rowWarps * t.kWarps }
func (t *tiling) threads() int { return loaders + t.workers() }
func (t *tiling) parts() int   { return t.kWarps * t.split }

// persistent CTAs loop over tiles: see tiles.cuh.
func (t *tiling) persistent() bool { return t.parts() == 1 && !t.resident }

// mappable tilings may use tensor maps, whose boxes hold up to 256 rows: see courier.cuh.
func (t *tiling) mappable() bool { return t.wgmma && !t.resident && t.kWarps == 1 && t.rows() <= 256 }

// mayOverlap staging with the product: see stagers.cuh. Other tilings have no registers or issue slots to spare.
func (t *tiling) mayOverlap() bool {
	return t.persistent() && !t.fp8 && t.tokens >= 128 && t.rowWarps == 8 && t.laneRows == 2
}

// vectorsCarriedInRegisters is as many as fit beside the sums: see carry.cuh.
func (t *tiling) vectorsCarriedInRegisters() int {
	switch {
	case !t.fp8 || t.rowWarps > 8:
		return 0
	case t.relay || t.split > 1:
		return 8
	default:
		return min(t.sums()/8, 12)
	}
}

func (t tiling) String() string {
	instruction, source := "mma", "staged"
	if t.fp8 {
		instruction = "wgmma-fp8"
	} else if t.wgmma {
		instruction = "wgmma"
	}
	if t.resident {
		source = "resident"
	} else if t.relay {
		source = "relayed"
	}
	return fmt.Sprintf("%s %s tile=%dx%d warps=%dx%d split=%d persm=%d",
		instruction, source, t.tokens, t.rows(), t.rowWarps, t.kWarps, t.split, t.ctasInSM)
}

// launchRegisters is what each thread gets at launch. Each of an SM's four schedulers has a quarter of the registers.
func (t *tiling) launchRegisters() int {
	return min(registersInSM/quant.RoundUp(t.threads()*t.ctasInSM, 128)/8*8, 248)
}

// neededRegisters keeps a worker from spilling: the sums, mma's activations, and room to decode.
func (t *tiling) neededRegisters() int {
	if t.wgmma {
		return t.sums() + 48 + 8*t.laneRows + t.tokens/64*2*t.laneRows
	}
	return max(2*t.tokens+48, 72)
}

// registers says what the loaders keep and the workers get, where Hopper must move registers between them.
func (t *tiling) registers() (loader, worker int) {
	wanted := t.neededRegisters()
	if t.wgmma {
		// The assembler likes to keep a whole span decoded.
		wanted = t.sums() + 32 + 20*t.laneRows + 4*t.vectorsCarriedInRegisters()
	}
	if t.launchRegisters() >= wanted {
		return 0, 0
	}
	for _, loader = range []int{56, 40} {
		worker = min((t.launchRegisters()*t.threads()-loader*loaders)/t.workers()/8*8, 248)
		if worker >= wanted {
			break
		}
	}
	return loader, worker
}

// sensible leaves out what cannot work, and what never came near winning in sweeps on an H100.
func (t *tiling) sensible() bool {
	_, moved := t.registers()
	switch {
	case t.wgmma && t.rowWarps%4 != 0,
		moved > 0 && moved < t.neededRegisters(),
		t.laneRows == 2 && (t.ctasInSM > 1 || t.kWarps > 1 && t.tokens > 64 || t.rowWarps == 4 && t.tokens > 128),
		t.ctasInSM > 1 && t.workers() > 256,
		t.resident && (t.tokens > 32 || t.relay),
		t.tokens == 1 && !t.resident,
		t.relay && (t.tokens < 48 || t.wgmma && (t.tokens < 128 || t.rows() != 128) || !t.persistent()),
		t.fp8 && (t.ctasInSM > 1 || t.kWarps > 1):
		return false
	}
	return true
}

// tilings lists all that a planner may choose from.
var tilings = sync.OnceValue(func() (all []tiling) {
	instructions := []struct {
		wgmma, fp8 bool
		laneRows   int
		tokens     []int
	}{
		{false, false, 4, []int{1, 8, 16, 32, 48}},
		{true, false, 4, []int{16, 32, 48, 64, 96, 128}},
		{true, false, 2, []int{16, 32, 48, 64, 80, 96, 128, 160, 192, 256}},
		{true, true, 2, []int{128, 256}},
	}
	warps := [][2]int{{1, 4}, {1, 8}, {2, 2}, {2, 4}, {2, 8}, {4, 1}, {4, 2}, {4, 4}, {8, 1}, {8, 2}, {12, 1}}
	for _, instruction := range instructions {
		for _, tokens := range instruction.tokens {
			for _, w := range warps {
				for _, split := range []int{1, 2, 3, 4, 6, maxSplit} {
					for options := range 8 {
						t := tiling{
							wgmma: instruction.wgmma, fp8: instruction.fp8, resident: options&2 != 0, relay: options&4 != 0,
							tokens: tokens, rowWarps: w[0], kWarps: w[1], split: split, laneRows: instruction.laneRows,
							ctasInSM: 1 + options&1,
						}
						if t.sensible() {
							all = append(all, t)
						}
					}
				}
			}
		}
	}
	return all
})
