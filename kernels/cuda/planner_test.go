package cuda

import (
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"aiter_go/quant"
)

var h100 = &card{describedCard(9, 0, 132, 228, 3.35e12).Limits, [...]int{0, 132, 66, 39, 30, 22, 17, 15, 15}, nil}

func allCards() map[string]*card {
	all := maps.Clone(otherCards)
	all["sm_90a"] = h100
	return all
}

func mxfp4(m, n, k int) problem {
	return problem{m: m, n: n, k: k, batches: 1, format: quant.MXFP4, pieces: 1, groupBlocks: 1}
}

func randomProblem(r *rand.Rand) problem {
	size := func(bits int) int { return 1 + r.IntN(1<<r.IntN(bits+1)) }
	p := mxfp4(size(16), 32*size(17), 32*size(13))
	switch r.IntN(5) {
	case 0:
		p.pieces = 2
	case 1:
		p.format, p.m, p.batches = quant.NVFP4, 1, size(17)
	case 2:
		p.format, p.groupBlocks = quant.AWQ, 1+3*r.IntN(2)
	case 3:
		p.mayUseFP8 = true
	}
	return p
}

func TestEveryProblemGetsAPlanThatFitsItsCard(t *testing.T) {
	for name, card := range allCards() {
		r := rand.New(rand.NewPCG(1, 2))
		for range 300 {
			problem := randomProblem(r)
			p := planOn(card, problem)
			_, fits := layOut(p.tiling, &problem, card.Limits)
			switch {
			case !fits,
				p.sharedBytes > card.SharedBytesPerBlock,
				(p.sharedBytes+reservedSharedBytes)*p.ctasInSM > card.SharedBytesPerSM,
				p.rowTiles*p.rows() < problem.n || p.tokenTiles*p.tokens < problem.m || p.stages*p.kWarps*span < problem.k,
				p.slots < 1 || p.ctas < 1,
				p.relay && (p.relayedTiles*p.stages < p.ctas || (p.tiles-p.relayedTiles)%p.ctas != 0),
				p.fp8 && !problem.mayUseFP8,
				card != h100 && (p.wgmma || p.split > 1 || p.workerRegisters > 0):
				t.Fatalf("%s: %+v got %v", name, problem, &p)
			}
		}
	}
}

func TestMovedRegistersAddUp(t *testing.T) {
	for _, tiling := range tilings() {
		loader, worker := tiling.registers()
		if loader*loaders+worker*tiling.workers() > tiling.launchRegisters()*tiling.threads() ||
			worker > 0 && tiling.workers()%128 != 0 {
			t.Errorf("%v would hang with %d and %d registers", tiling, loader, worker)
		}
	}
}

var layers = [][2]int{{4096, 4096}, {6144, 4096}, {14336, 4096}, {4096, 14336}, {28672, 8192}, {2880, 512}}

func TestALayerHasFewVariants(t *testing.T) {
	for _, layer := range layers {
		seen := map[tiling]bool{}
		for m := 1; m <= 8192; m++ {
			seen[planOn(h100, mxfp4(m, layer[0], layer[1])).tiling] = true
		}
		if len(seen) > 24 {
			t.Errorf("%v has %d tilings", layer, len(seen))
		}
	}
}

func TestScratchIsSmallBesideTheWeightsUpToM64(t *testing.T) {
	for _, layer := range layers {
		for m := 1; m <= 64; m++ {
			if p := planOn(h100, mxfp4(m, layer[0], layer[1])); p.scratch().bytes > 2*64*layer[1] {
				t.Errorf("%v at M = %d: %v", layer, m, &p)
			}
		}
	}
}

func TestLayoutsAndPackingDoNotChangeThePlan(t *testing.T) {
	planned := map[problem]bool{}
	for _, l := range []Layer{
		{QuantizeX: true}, {PackedX: true}, {QuantizeX: true, Shuffled: true}, {PackedX: true, Shuffled: true},
	} {
		for _, l.DType = range []quant.DType{quant.BF16, quant.F16, quant.F32} {
			l.N, l.K, l.Format = 4096, 2880, quant.MXFP4
			job := l.job(33)
			o, fast := operandsOf(job)
			if !fast {
				t.Fatalf("%+v misses the tensor cores", l)
			}
			planned[problemOf(job, o)] = true
		}
	}
	if len(planned) != 1 {
		t.Errorf("the planner sees %v", planned)
	}
}

func TestForceRefusesWhatItDoesNotKnow(t *testing.T) {
	if err := Force("mma staged tile=7x7"); err == nil || !strings.Contains(err.Error(), "7x7") {
		t.Errorf("got %v", err)
	}
	if forced.Load() != nil {
		t.Error("something was forced")
	}
}
