package cpu

import (
	"math"
	"slices"

	"aiter_go/quant"
)

// xRow returns the row of X that goes with a row of a whole product.
func (t *tile) xRow(m int) int {
	if t.grouped != nil {
		return t.grouped.XRow(int(t.slots[m]))
	}
	return m
}

// outRow returns the row of Out, and of the bias, that goes with a row of the tile.
func (t *tile) outRow(m int) int {
	if t.grouped != nil {
		return int(t.slots[t.m+m])
	}
	return t.m + m
}

// alpha returns the factor of a row of the tile.
func (t *tile) alpha(m int) float32 {
	if t.grouped != nil && t.grouped.Weighted {
		return t.grouped.Routing.Weight(t.outRow(m))
	}
	return t.job.Alpha * t.job.XFactor(t.m+m)
}

// scale multiplies the sums of count rows of W by their factors, and adds the bias.
func (w *worker) scale(t *tile, sums []float32, first, count int) {
	job, padded := t.job, quant.RoundUp(count, vectorFloats)
	global, eachOwn := globalScale(&job.Global), job.Global.Cols > 1
	if eachOwn {
		global = 1
		for i := range count {
			w.others[i] = job.GlobalOf(first + i)
		}
	}
	for m := range t.rows {
		row, alpha := sums[m*t.sumStride:], t.alpha(m)
		if eachOwn {
			w.weigh(row, w.others[:], 1, padded)
		}
		if job.Bias.Present() {
			w.load(w.values[:], &job.Bias, t.outRow(m), first, count)
			w.combine(row, w.values[:], global, alpha, job.Beta, padded)
		} else if global != 1 || alpha != 1 {
			w.combine(row, allZeros[:], global, alpha, 0, padded)
		}
	}
}

// activate fills dst, which may be either of the other two. All three have room up to a multiple of vectorFloats.
func (w *worker) activate(gate *quant.Gate, dst, gates, ups []float32) {
	limit, padded := gate.Limit, quant.RoundUp(len(dst), vectorFloats)
	if limit == 0 {
		limit = math.Float32frombits(infinityBits)
	}
	switch gate.Activation {
	case quant.SiLU:
		w.sigmoidGate(dst[:padded], gates[:padded], ups[:padded], limit, 1, 0, 0, padded)
	case quant.ClampedSwiGLU:
		w.sigmoidGate(dst[:padded], gates[:padded], ups[:padded], limit, gate.Alpha, 0, 1, padded)
	case quant.GELUTanh:
		const linear = 2 * math.Sqrt2 / math.SqrtPi
		w.sigmoidGate(dst[:padded], gates[:padded], ups[:padded], limit, linear, linear*0.044715, 0, padded)
	default:
		for i := range dst {
			dst[i] = float32(gate.Apply(float64(gates[i]), float64(ups[i])))
		}
	}
}

// activateInPlace leaves the results of values, which hold whole pairs, at their start.
func (w *worker) activateInPlace(gate *quant.Gate, values []float32) {
	switch {
	case gate.Paired() && gate.Pairing == quant.Alternate:
		for pairs := range slices.Chunk(view[[2]float32](values), segment) {
			for i, pair := range pairs {
				w.values[i], w.others[i] = pair[0], pair[1]
			}
			w.activate(gate, w.values[:len(pairs)], w.values[:], w.others[:])
			values = values[copy(values, w.values[:len(pairs)]):]
		}
	case gate.Paired():
		run := gate.Pairing.Run(len(values))
		for i := 0; 2*i < len(values); i += run {
			w.activate(gate, values[i:i+run], values[2*i:], values[2*i+run:])
		}
	case gate.Activation != quant.NoActivation:
		w.activate(gate, values, values, values)
	}
}
