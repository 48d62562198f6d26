package quant

import "math"

// QuantizeAWQ rounds weights to nearest into AWQ's layout, in float32. Its outputs are contiguous.
//
// A group's 15 steps span its values and zero. A group that holds a NaN or an infinity, or whose step overflows,
// gets a NaN scale, with codes and zero point 0.
type QuantizeAWQ struct {
	W      Matrix // [N, K], N a multiple of 8
	Codes  Matrix // I32 [K, N/8]
	Scales Matrix // BF16 or F16 [K/Group, N]
	Zeros  Matrix // I32 [K/Group, N/8]
	Group  int
}

// leastAWQRange keeps the step of a constant group above zero, also in float16.
const leastAWQRange = 1e-5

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
	step = q.Scales.DType.Round(float64(max(high-low, leastAWQRange) / 15))
	if !finite(step) {
		return nan(), 0
	}
	return step, nearestNibble(-low/step, 0)
}

func nearestNibble(steps, zero float32) float32 {
	if steps != steps {
		return 0
	}
	return min(max(float32(math.RoundToEven(float64(steps)))+zero, 0), 15)
}
