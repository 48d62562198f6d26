package cuda

import "aiter_go/quant"

const (
	chunkSpans = 4 // see stagers.cuh
	// A band of bandTokens makes a wave of tiles read least, as a token has four times the bytes of a row of weights.
	bandTokens = 1024
	// With fewer rows than leastOverlappedRows, the product outruns the warps that stage during it.
	leastOverlappedRows = 2048
	// A tile works on a head of headTokenSpans for as long as those warps take to finish their first chunks.
	headTokenSpans = 3072
	// Leaving fewer bytes of the first band to them gained nothing on an H200.
	leastSparedBytes = 2 << 20
)

// order says in which order tiles are multiplied and their activations staged.
type order struct {
	firstBand, band int // in tiles of tokens: see tiles.cuh
	// The pre-pass stages the first headSpans spans of the first headTiles tiles if the product can stage the rest.
	headTiles, headSpans int
}

func orderOf(p *plan, n int) order {
	firstBand := min(p.tokenTiles, quant.CeilDiv(p.ctas, p.rowTiles))
	o := order{firstBand, max(firstBand, bandTokens/max(p.tokens, 128)), p.tokenTiles, p.spans()}
	// If all tiles are relayed, the first wave begins anywhere.
	if !p.mayOverlap() || p.relayedTiles == p.tiles || n < leastOverlappedRows {
		return o
	}
	o.headTiles = firstBand
	spans := quant.RoundUp(headTokenSpans/p.tokens, chunkSpans)
	if firstBand*p.tokens*(p.spans()-spans)*span*2 >= leastSparedBytes {
		o.headSpans = spans
	}
	return o
}
