package quant

import "math"

// RoundBlocks rounds each block of weights on the grid, of a few that it tries, that costs the layer's output least.
//
// On one grid, weight i of a block is first moved by the errors of those before it, as in GPTQ:
//
//	target[i] = w[i] + sum over j < i of Feedback[i][j] * (w[j] - rounded[j])
//	loss      = sum over i of Importance[i] * (target[i] - rounded[i])^2
//
// Without Feedback, that is rounding to nearest under a weighted search of the scale. Every operation is a float32
// one, unfused and in this order, so all back ends give the same bits. The outputs are contiguous.
//
// A block that holds a NaN or an infinity gets a NaN scale.
type RoundBlocks struct {
	Format Format
	Block  int
	// W is transposed, so that neighbours in memory, which the back ends take together, belong to different blocks.
	W          Matrix // F32 [K, N]
	Importance Matrix // F32 [1, K]
	Feedback   Matrix // F32 [K, Block], optional: row k holds the factors for the weights of k's block
	Global     Matrix // F32 [1, N], NVFP4 only

	Levels Matrix // F32 [K, N]: E2M1 values, or AWQ's codes less their zero point
	Scales Matrix // [K/Block, N], as numbers: BF16 or F16 for AWQ, else F32
	Zeros  Matrix // F32 [K/Block, N], 0 but for AWQ
	Losses Matrix // F32 [K/Block, N]
}

// A Grid holds the values Step * level. Step is Scale, times NVFP4's global scale.
type Grid struct{ Scale, Step, Zero float32 }

// The grids that are tried after the one that rounding to nearest takes.
const (
	// NVFP4's scale bytes, from that one's: 7 up is where the largest weight has level 3 and not 6.
	nvBelow, nvAbove = 2, 7
	// AWQ's steps, in parts of that one's, each with the two zero points that centre it best.
	awqSteps, awqFirstStep, awqStepParts = 16, 68, 64

	// MaxGrids is the most that Grids gives.
	MaxGrids = 1 + 2*awqSteps
)

// Grids appends the grids to try for a block whose weights and zero span low..high. Their number depends on the format
// alone: one that the format cannot hold is replaced by a neighbour.
func (r *RoundBlocks) Grids(grids []Grid, low, high, global float32) []Grid {
	largest := max(abs(low), high)
	switch r.Format {
	case MXFP4:
		usual := int(Even.Scale(math.Float32bits(abs(largest))))
		for _, offset := range [...]int{0, -1, 1} {
			scale := float32(pow2(min(max(usual+offset, 1), 253) - E8M0One))
			if usual == E8M0NaN {
				scale = nan()
			}
			grids = append(grids, Grid{Scale: scale, Step: scale})
		}
	case NVFP4:
		usual := int(NVScale(largest, global))
		for i := range nvBelow + 1 + nvAbove {
			offset := (i+nvBelow)%(nvBelow+1+nvAbove) - nvBelow // 0 comes first
			scale := float32(e4m3.decode(uint32(min(max(usual+offset, 1), E4M3NaN-1))))
			if usual == E4M3NaN {
				scale = nan()
			}
			grids = append(grids, Grid{Scale: scale, Step: scale * global})
		}
	case AWQ:
		return r.awqGrids(grids, low, high)
	default:
		panic("quant: no grids for " + r.Format.String())
	}
	return grids
}

// Span returns the lowest and the highest level of a grid.
func (r *RoundBlocks) Span(grid Grid) (lowest, highest float32) {
	if r.Format.Traits().HasZeros {
		return 0 - grid.Zero, 15 - grid.Zero
	}
	return -6, 6
}

// level rounds to the nearest level, ties to the even code.
func (r *RoundBlocks) level(steps float32, grid Grid) float32 {
	lowest, highest := r.Span(grid)
	if !(steps < highest) {
		return highest
	}
	if steps = max(steps, lowest); !r.Format.Traits().FP4 {
		return float32(math.RoundToEven(float64(steps))) + 0
	}
	return DecodeE2M1(EncodeE2M1(steps)) + 0 // adding 0 drops the sign of -0
}

// try writes a block's levels on one grid, and returns their loss.
func (r *RoundBlocks) try(block, n int, grid Grid) (loss float32) {
	first, errors := block*r.Block, make([]float32, r.Block)
	for i := range r.Block {
		w := r.W.Float(first+i, n)
		target := w
		for j := 0; j < i && r.Feedback.Present(); j++ {
			target += float32(r.Feedback.Float(first+i, j) * errors[j])
		}
		level := r.level(target*(1/grid.Step), grid)
		r.Levels.SetFloat(first+i, n, float64(level))
		rounded := float32(level * grid.Step)
		errors[i] = w - rounded
		loss += float32(r.Importance.Float(0, first+i) * float32((target-rounded)*(target-rounded)))
	}
	return loss
}

// One is the reference for one block of output n. Of grids with equal losses, the first wins.
func (r *RoundBlocks) One(block, n int) {
	var low, high, global float32
	for k := block * r.Block; k < (block+1)*r.Block; k++ {
		low, high = min(low, r.W.Float(k, n)), max(high, r.W.Float(k, n))
	}
	if r.Global.Present() {
		global = r.Global.Float(0, n)
	}
	var best Grid
	var least float32
	for i, grid := range r.Grids(nil, low, high, global) {
		if loss := r.try(block, n, grid); i == 0 || loss < least {
			best, least = grid, loss
		}
	}
	r.Record(block, n, best, r.try(block, n, best))
}

// Record writes what a block has beside its levels.
func (r *RoundBlocks) Record(block, n int, grid Grid, loss float32) {
	r.Scales.SetFloat(block, n, float64(grid.Scale))
	r.Zeros.SetFloat(block, n, float64(grid.Zero))
	r.Losses.SetFloat(block, n, float64(loss))
}
