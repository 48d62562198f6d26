package plan

import (
	"math/rand/v2"
	"strings"
	"testing"

	"aiter_go/quant"
)

var h100 = Cards["H100"]

func planOn(card *Card, p Problem) Plan {
	var plans [1]Plan
	Choose(plans[:], []Problem{p}, card)
	return plans[0]
}

func mxfp4(m, n, k int) Problem {
	return Problem{M: m, N: n, K: k, Batches: 1, Format: quant.MXFP4, GroupBlocks: 1}
}

func randomProblem(r *rand.Rand) Problem {
	size := func(bits int) int { return 1 + r.IntN(1<<r.IntN(bits+1)) }
	p := mxfp4(size(16), 32*size(17), 32*size(13))
	switch r.IntN(5) {
	case 0:
		p.Halves = true
	case 1:
		p.Format, p.M, p.Batches = quant.NVFP4, 1, size(17)
	case 2:
		p.Format, p.GroupBlocks = quant.AWQ, 1+3*r.IntN(2)
	case 3:
		p.MayUseFP8, p.DirectX = true, true
	}
	return p
}

func TestEveryProblemGetsAPlanThatFitsItsCard(t *testing.T) {
	for name, card := range Cards {
		r := rand.New(rand.NewPCG(1, 2))
		for range 300 {
			problem := randomProblem(r)
			p := planOn(card, problem)
			_, fits := LayOut(p.Tiling, &problem, card)
			switch {
			case !fits,
				p.SharedBytes > card.SharedBytesPerBlock,
				(p.SharedBytes+reservedSharedBytes)*p.CTAsInSM > card.SharedBytesPerSM,
				p.RowTiles*p.Rows() < problem.N || p.TokenTiles*p.Tokens < problem.M || p.Stages*p.KWarps*Span < problem.K,
				p.Buffers < 1 || p.CTAs < 1,
				p.StreamK && (p.StreamedTiles*p.Stages < p.CTAs || (p.Tiles-p.StreamedTiles)%p.CTAs != 0),
				p.FP8 && !problem.MayUseFP8,
				p.InOrder && !problem.DirectX,
				!card.Hopper && (p.WGMMA || p.Split > 1 || p.ConsumerRegisters > 0):
				t.Fatalf("%s: %+v got %v", name, problem, &p)
			}
		}
	}
}

func TestMovedRegistersAddUp(t *testing.T) {
	for _, tiling := range Tilings() {
		producer, consumer := tiling.registers()
		if producer*Producers+consumer*tiling.consumers() > tiling.LaunchRegisters()*tiling.Threads() ||
			consumer > 0 && tiling.consumers()%128 != 0 {
			t.Errorf("%v would hang with %d and %d registers", tiling, producer, consumer)
		}
	}
}

var layers = [][2]int{{4096, 4096}, {6144, 4096}, {14336, 4096}, {4096, 14336}, {28672, 8192}, {2880, 512}}

func TestALayerHasFewVariants(t *testing.T) {
	for _, layer := range layers {
		for _, direct := range []bool{false, true} {
			p, seen := mxfp4(1, layer[0], layer[1]), map[Tiling]bool{}
			for p.DirectX = direct; p.M <= 8192; p.M++ {
				seen[planOn(h100, p).Tiling] = true
			}
			if len(seen) > 36 {
				t.Errorf("%v has %d tilings", layer, len(seen))
			}
		}
	}
}

func TestScratchIsSmallBesideTheWeightsUpToM64(t *testing.T) {
	for _, layer := range layers {
		for m := 1; m <= 64; m++ {
			if p := planOn(h100, mxfp4(m, layer[0], layer[1])); p.Scratch().Bytes > 2*64*layer[1] {
				t.Errorf("%v at M = %d: %v", layer, m, &p)
			}
		}
	}
}

func TestThePrePassOfBatchesCostsWhatAllTheirRowsDo(t *testing.T) {
	tiling, _ := Named("wgmma prepared tile=128x128 warps=8x1 split=1 persm=1")
	start := func(batches, m int) float64 {
		problem := mxfp4(m, 2048, 4096)
		problem.Batches = batches
		p, _ := LayOut(tiling, &problem, h100)
		return Fitted.start(&p, &problem, 1, 1e6)
	}
	if batched, tall := start(16, 256), start(1, 16*256); batched != tall {
		t.Errorf("16 batches take %g us, and their rows in one %g", batched, tall)
	}
}

func TestOverridesRefuseWhatTheyDoNotKnow(t *testing.T) {
	for _, text := range []string{"mma prepared tile=7x7", Tilings()[0].String() + " | " + Tilings()[len(Tilings())-1].String()} {
		if _, err := ParseOverride(text); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v", err)
		}
	}
}

func TestExpertsShareTilesThatHoldAnyRouting(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	for _, card := range Cards {
		for range 40 {
			up := mxfp4(1+r.IntN(1<<r.IntN(15)), 64*(1+r.IntN(200)), 32*(1+r.IntN(200)))
			up.Routing = Routing{PerToken: 1 + r.IntN(8), Experts: 1 + r.IntN(300), AllExperts: 300}
			down := up
			down.N, down.K, up.Halves = up.K, up.N/2, true
			var plans [2]Plan
			if !Choose(plans[:], []Problem{up, down}, card) || plans[0].Tokens != plans[1].Tokens {
				t.Fatalf("%+v got %v", up, plans)
			}
			// All experts but one get a single slot.
			singles := min(up.Experts, up.Slots()) - 1
			if singles+quant.CeilDiv(up.Slots()-singles, plans[0].Tokens) > plans[0].TokenTiles {
				t.Fatalf("%+v got only %d tiles of %d", up, plans[0].TokenTiles, plans[0].Tokens)
			}
		}
	}
}

func TestInvariantPlansShareTheOrderOfTheirSums(t *testing.T) {
	r := rand.New(rand.NewPCG(7, 8))
	for name, card := range Cards {
		for range 6 {
			problem, orders := randomProblem(r), map[[2]int]bool{}
			for _, problem.M = range []int{1, 5, 48, 200, 3000} {
				var plans [1]Plan
				if _, err := new(Override).Choose(plans[:], []Problem{problem}, card, true); err != nil {
					t.Fatalf("%s: %+v: %v", name, problem, err)
				}
				p := &plans[0]
				if orders[[2]int{p.KWarps, p.Split * p.SerialParts}] = true; len(orders) > 1 || p.StreamK || p.FP8 {
					t.Fatalf("%s: %+v got %v, among %v", name, problem, p, orders)
				}
			}
		}
	}
}

func TestSwizzledBoxesAreAligned(t *testing.T) {
	for _, tiling := range Tilings() {
		problem := mxfp4(4096, 4096, 4096)
		problem.MayUseFP8 = true
		p, fits := LayOut(tiling, &problem, h100)
		if !fits || !p.MayUseTMA() {
			continue
		}
		if p.WeightStageBytes%1024 != 0 || p.XStageBytes%1024 != 0 {
			t.Errorf("%v has buffers of %d and %d bytes", tiling, p.WeightStageBytes, p.XStageBytes)
		}
	}
}
