package cpu

import (
	"math"
	"slices"

	"aiter_go/quant"
)

// exactSums returns the sums of one column of the tile in float64, for the given rows.
func (w *worker) exactSums(t *tile, column int, rows []int) (sums [tileRows]float64) {
	var weights [quant.MXBlock]float64
	for first := 0; first < t.W.K && w.proceed(2*len(weights)*(8+len(rows))); first += len(weights) {
		block := weights[:min(len(weights), t.W.K-first)]
		for i := range block {
			block[i] = t.W.Value(t.n+column, first+i)
		}
		for _, m := range rows {
			for i, weight := range block {
				sums[m] += weight * t.x.value(m, first+i)
			}
		}
		if slices.ContainsFunc(block, math.IsNaN) {
			break
		}
	}
	return sums
}

var everyRow = tabulate(tileRows, func(m byte) int { return int(m) })

func (w *worker) computeExactly(t *tile) {
	for column := range t.columns {
		sums := w.exactSums(t, column, everyRow[:t.rows])
		for m := range t.rows {
			t.Finish(t.m+m, t.n+column, func(int) float64 { return sums[m] })
		}
	}
}

// repair sums again whatever is not finite. That lets the kernels ignore extreme scales: a factor on the way may
// overflow although the product, such as 2^127 * 4 * 2^-127, does not.
func (w *worker) repair(t *tile) {
	var suspects, rows []int
	for m := range t.rows {
		if w.largestBits(w.sums[m*t.sumStride:][:t.columns]) >= infinityBits && t.x.finiteRow(m, t.W.K) {
			suspects = append(suspects, m)
		}
	}
	for column := 0; column < t.columns && suspects != nil; column++ {
		rows = rows[:0]
		for _, m := range suspects {
			if !finite(w.sums[m*t.sumStride+column]) {
				rows = append(rows, m)
			}
		}
		if len(rows) > 0 {
			sums := w.exactSums(t, column, rows)
			for _, m := range rows {
				w.sums[m*t.sumStride+column] = float32(sums[m])
			}
		}
	}
}

// finiteRow reports whether a row could have a finite sum.
func (x *activations) finiteRow(m, depth int) bool {
	for k := 0; k < depth; k += max(x.block, 1) {
		if v := x.value(m, k); v-v != 0 {
			return false
		}
	}
	return true
}
