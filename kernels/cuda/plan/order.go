package plan

import "aiter_go/quant"

const (
	// A rasterisation group of groupTokens makes a wave of tiles read least, as a token has four times the bytes of a
	// row of weights.
	groupTokens = 1024
	// With fewer rows than leastOverlappedRows, the product outruns the warps that prepare during it.
	leastOverlappedRows = 2048
	// A tile works on a head of headTokenSpans for as long as those warps take to finish their first panels.
	headTokenSpans = 3072
	// Leaving fewer bytes of the first group to them gained nothing on an H200.
	leastSparedBytes = 2 << 20
	// Tiles of experts with up to smallTileTokens seldom share their weights with the next one.
	smallTileTokens = 32
)

// Order says in which order tiles are multiplied and their activations prepared.
type Order struct {
	FirstRasterGroup, RasterGroup int // in tiles of tokens: see scheduler.cuh
	// The pre-pass prepares the first HeadSpans spans of the first HeadTiles tiles if the product can prepare the rest.
	HeadTiles, HeadSpans int
}

func orderOf(p *Plan, n int) Order {
	first, later := min(p.AllTokenTiles(), quant.CeilDiv(p.CTAs, p.RowTiles)), groupTokens/max(p.Tokens, 128)
	if p.Schedule != Batched {
		if p.Tokens <= smallTileTokens {
			later = 1
		}
		first = later
	}
	o := Order{first, max(first, later), p.AllTokenTiles(), p.Spans()}
	// If all tiles are streamed, the first wave begins anywhere.
	if !p.MayOverlap() || p.StreamedTiles == p.Tiles || n < leastOverlappedRows {
		return o
	}
	o.HeadTiles = first
	spans := quant.RoundUp(headTokenSpans/p.Tokens, PanelSpans)
	if first*p.Tokens*(p.Spans()-spans)*Span*2 >= leastSparedBytes {
		o.HeadSpans = spans
	}
	return o
}
