package quant

import "math"

// QuantizeAWQ rounds weights to nearest into AWQ's layout, in float32. Its outputs are contiguous.
//
// A group's 15 steps span its values and zero. A group that holds a NaN, or a value beyond the largest number of the
// scales' type, gets a NaN scale, with codes and zero point 0.
type QuantizeAWQ struct {
	W      Matrix // [N, K], N a multiple of 8
	Codes  Matrix // I32 [K, N/8]
	Scales Matrix // BF16 or F16 [K/Group, N]
	Zeros  Matrix // I32 [K/Group, N/8]
	Group  int
}

// smallAWQRange is the range given to a group of zeros. Below it, a float16 step has too few bits to be rounded down.
const smallAWQRange = 1e-5

// Column is the reference for one column of Codes and Zeros: eight rows of W.
func (q *QuantizeAWQ) Column(col int) {
	for group := range q.Scales.Rows {
		first := group * q.Group
		var steps, zeros [AWQColumns]float32
		var zeroWord uint32
		for i := range AWQColumns {
			steps[i], zeros[i] = q.grid(col*AWQColumns+i, first)
			q.Scales.SetFloat(group, col*AWQColumns+i, float64(steps[i]))
			zeroWord |= uint32(zeros[i]) << AWQShift(i)
		}
		q.Zeros.SetWord(group, col, zeroWord)
		for k := first; k < first+q.Group; k++ {
			var word uint32
			for i := range AWQColumns {
				word |= uint32(nearestNibble(q.W.Float(col*AWQColumns+i, k)/steps[i], zeros[i])) << AWQShift(i)
			}
			q.Codes.SetWord(k, col, word)
		}
	}
}

func (q *QuantizeAWQ) grid(row, first int) (step, zero float32) {
	var low, high float32
	for k := first; k < first+q.Group; k++ {
		v := q.W.Float(row, k)
		low, high = min(low, v), max(high, v)
	}
	return q.Grid(low, high)
}

// Grid returns the scale and zero point of a group whose values and zero span low..high.
func (q *QuantizeAWQ) Grid(low, high float32) (step, zero float32) {
	dtype, largest := q.Scales.DType, float32(0x1.FEp127)
	if dtype == F16 {
		largest = 65504
	}
	if !(max(-low, high) <= largest) {
		return nan(), 0
	}
	switch width := high - low; {
	case width == 0:
		step = float32(smallAWQRange) / 15
	case width < smallAWQRange && dtype == F16:
		step = float32(math.Ceil(float64(width*0x1p24/15))) * 0x1p-24
	case finite(width):
		step = max(width/15, 0x1p-126)
	default:
		step = high/15 - low/15
	}
	step = dtype.Round(float64(step))
	zero = nearestNibble(-low/step, 0)
	// The grid may reach beyond the values, but must not decode to infinity. The margin outweighs the rounding.
	if reach := max(zero, 15-zero); reach*step > largest {
		step = dtype.Round(float64(largest / reach * (1 - 0x1p-8)))
	}
	return step, zero
}

func nearestNibble(steps, zero float32) float32 {
	if steps != steps {
		return 0
	}
	return min(max(float32(math.RoundToEven(float64(steps)))+zero, 0), 15)
}

func (r *RoundBlocks) awqGrids(grids []Grid, low, high float32) []Grid {
	usual, zero := (&QuantizeAWQ{Scales: r.Scales}).Grid(low, high)
	first := Grid{usual, usual, zero}
	grids = append(grids, first)
	for i := range awqSteps {
		step := r.Scales.DType.Round(float64(usual * (float32(awqFirstStep-i) / awqStepParts)))
		if !(step >= 0x1p-126 && finite(r.Scales.DType.Round(float64(15*step)))) {
			grids = append(grids, first, first)
			continue
		}
		below := float32(math.Floor(float64(7.5 - float32((low+high)/(2*step)))))
		grids = append(grids, Grid{step, step, min(max(below, 0), 15)}, Grid{step, step, min(max(below+1, 0), 15)})
	}
	return grids
}
