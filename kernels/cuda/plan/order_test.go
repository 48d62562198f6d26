package plan

import (
	"math/rand/v2"
	"testing"

	"aiter_go/quant"
)

func TestHeadIsWholePanelsOfTheFirstWave(t *testing.T) {
	r, partial := rand.New(rand.NewPCG(3, 4)), 0
	for range 2000 {
		problem := mxfp4(1+r.IntN(9000), 32*(1+r.IntN(900)), 32*(1+r.IntN(900)))
		problem.Batches = 1 + r.IntN(3)
		p := planOn(h100, problem)
		tiles := problem.Batches * p.TokenTiles
		if p.HeadTiles == tiles && p.HeadSpans == p.Spans() {
			continue
		}
		partial++
		counters := (p.Scratch().TokenFactors - p.Scratch().OverlapCounts) / 4
		if p.HeadTiles != p.FirstRasterGroup || p.FirstRasterGroup*p.RowTiles < p.CTAs ||
			p.HeadSpans != p.Spans() && (p.HeadSpans > p.Spans() || p.HeadSpans%PanelSpans != 0) ||
			counters != 1+tiles*quant.CeilDiv(p.Spans(), PanelSpans) {
			t.Fatalf("%+v got %v with %+v and %d counters", problem, &p, p.Order, counters)
		}
	}
	if partial < 1000 {
		t.Errorf("only %d plans overlap", partial)
	}
}
