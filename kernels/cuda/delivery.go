package cuda

import "aiter_go/quant"

// delivery says how a call's operands and results move. Unlike the plan it depends on their layouts, and it has no
// effect on the order of a sum.
type delivery struct {
	mapped     bool // see courier.cuh
	overlapped bool // see stagers.cuh
	boxTokens  int  // see outbox.cuh
}

func (d delivery) String() string {
	text := "loads=threads"
	if d.mapped {
		text = "loads=tma"
	}
	if d.boxTokens > 0 {
		text += " stores=tma"
	} else {
		text += " stores=threads"
	}
	if d.overlapped {
		text += " overlapped"
	}
	return text
}

func deliveryOf(p *plan, job *quant.Gemm, o operands) (d delivery) {
	if !p.mappable() || job.Batches > 1 || !weightsMappable(&job.W, o) {
		return d
	}
	d.mapped = true
	// Other activations need more registers than a loader has.
	xIsLight := o.xAccess >= vector && o.xAccess != access(quant.F32)+vector && o.xScaleLayout != shuffledStrided
	d.overlapped = p.mayOverlap() && xIsLight
	if p.persistent() && o.quadStores && mappable(&job.Out) {
		d.boxTokens = p.boxTokens(o.outType.Bytes())
	}
	return d
}

// boxTokens is the largest whole fraction of a tile's tokens whose results fit a slot, or 0.
func (p *plan) boxTokens(resultBytes int) int {
	tokens := p.tokens
	for tokens > 0 && (p.tokens%tokens != 0 || tokens*p.rows()*resultBytes > p.xStageBytes) {
		tokens -= 8
	}
	return tokens
}

func mappable(m *quant.Matrix) bool {
	rowBytes, strideBytes := m.Cols*m.DType.Bytes(), m.RowStride*m.DType.Bytes()
	return rowsAligned(m, 16) && rowBytes%16 == 0 && strideBytes%16 == 0 && rowBytes <= strideBytes && strideBytes < 1<<40
}

func weightsMappable(w *quant.Operand, o operands) bool {
	if w.Format == quant.AWQ {
		return o.groupBlocks == 4 && mappable(&w.Data) && mappable(&w.Scales) && mappable(&w.Zeros)
	}
	return (w.Shuffled || mappable(&w.Data)) && o.scaleUnit == 16 && (w.ScalesShuffled || mappable(&w.Scales))
}
