package quant

// MaxAxes is the most axes that a Copy may have.
const MaxAxes = 16

// Axis is one loop of a Copy.
type Axis struct{ Count, DstStrideBytes, SrcStrideBytes int }

// Copy moves runs of bytes between two strided views. It serves shuffle_weight, its inverse, and tensors whose
// leading axes do not merge into the rows of a Matrix.
type Copy struct {
	Dst, Src []byte
	Axes     []Axis // outermost first
	RunBytes int
}

// Runs is the number of runs to move.
func (c *Copy) Runs() int {
	runs := 1
	for _, axis := range c.Axes {
		runs *= axis.Count
	}
	return runs
}

// Move is the reference for the run at index, counted with the last axis fastest.
func (c *Copy) Move(index int) {
	dst, src := 0, 0
	for i := len(c.Axes) - 1; i >= 0; i-- {
		axis := c.Axes[i]
		dst += index % axis.Count * axis.DstStrideBytes
		src += index % axis.Count * axis.SrcStrideBytes
		index /= axis.Count
	}
	copy(c.Dst[dst:dst+c.RunBytes], c.Src[src:])
}
