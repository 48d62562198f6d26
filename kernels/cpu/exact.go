package cpu

import (
	"math"
	"slices"

	"aiter_go/quant"
)

// exactSums returns the sums of one row of the weights in float64, for the given rows of the tile.
func (w *worker) exactSums(t *tile, n int, rows []int) (sums [pairedRows]float64) {
	var weights [quant.MXBlock]float64
	for first := 0; first < t.weights.K && w.proceed(2*len(weights)*(8+len(rows))); first += len(weights) {
		block := weights[:min(len(weights), t.weights.K-first)]
		for i := range block {
			block[i] = t.weights.Value(n, first+i)
		}
		for _, m := range rows {
			for i, weight := range block {
				sums[m] += weight * t.xValue(m, first+i)
			}
		}
		if slices.ContainsFunc(block, math.IsNaN) {
			break
		}
	}
	return sums
}

var everyRow = tabulate(pairedRows, func(m byte) int { return int(m) })

// computeExactly is compute with the reference's epilogue.
func (w *worker) computeExactly(t *tile, first, end int) {
	epilogue := *t.job
	for column := first; column < end; column++ {
		gateRow, upRow := epilogue.Gate.Rows(column, epilogue.W.Rows)
		gates := w.exactSums(t, t.origin+gateRow, everyRow[:t.rows])
		ups := gates
		if upRow != gateRow {
			ups = w.exactSums(t, t.origin+upRow, everyRow[:t.rows])
		}
		for m := range t.rows {
			epilogue.Alpha = t.alpha(m)
			epilogue.Finish(t.outRow(m), column, func(row int) float64 {
				if row == gateRow {
					return gates[m]
				}
				return ups[m]
			})
		}
	}
}

// repair sums again whatever is not finite. That lets the kernels ignore extreme scales: a factor on the way may
// overflow although the product, such as 2^127 * 4 * 2^-127, does not.
func (w *worker) repair(t *tile) {
	var suspects, rows []int
	for m := range t.rows {
		if w.largestBits(w.sums[m*t.sumStride:][:t.columns]) >= infinityBits && t.finiteRow(m) {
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
			sums := w.exactSums(t, t.n+column, rows)
			for _, m := range rows {
				w.sums[m*t.sumStride+column] = float32(sums[m])
			}
		}
	}
}

func (t *tile) xValue(m, k int) float64 {
	if t.method == paired && t.x.block == 0 {
		return t.pairs.value(m, k)
	}
	return t.x.value(m, k)
}

// finiteRow reports whether a row could have a finite sum.
func (t *tile) finiteRow(m int) bool {
	for k := 0; k < t.weights.K; k += max(t.x.block, 1) {
		if v := t.xValue(m, k); v-v != 0 {
			return false
		}
	}
	return true
}
