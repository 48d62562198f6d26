package cuda

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"aiter_go/quant"
)

func TestTheKernelHasTheSameChunks(t *testing.T) {
	if want := fmt.Sprintf("CHUNK_SPANS = %d,", chunkSpans); !strings.Contains(headers()["stagers.cuh"], want) {
		t.Errorf("stagers.cuh lacks %q, so its counters would not fit the scratch", want)
	}
}

func TestHeadIsWholeChunksOfTheFirstWave(t *testing.T) {
	r, partial := rand.New(rand.NewPCG(3, 4)), 0
	for range 2000 {
		problem := mxfp4(1+r.IntN(9000), 32*(1+r.IntN(900)), 32*(1+r.IntN(900)))
		p := planOn(h100, problem)
		if p.headTiles == p.tokenTiles && p.headSpans == p.spans() {
			continue
		}
		partial++
		counters := (p.scratch().tokenFactors - p.scratch().stagingCounts) / 4
		if p.headTiles != p.firstBand || p.firstBand*p.rowTiles < p.ctas ||
			p.headSpans != p.spans() && (p.headSpans > p.spans() || p.headSpans%chunkSpans != 0) ||
			counters != 1+p.tokenTiles*quant.CeilDiv(p.spans(), chunkSpans) {
			t.Fatalf("%+v got %v with %+v and %d counters", problem, &p, p.order, counters)
		}
	}
	if partial < 1000 {
		t.Errorf("only %d plans overlap", partial)
	}
}
