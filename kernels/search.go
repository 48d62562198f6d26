package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

var packedFormats = []string{quant.MXFP4.String(), quant.NVFP4.String(), quant.AWQ.String()}

// RoundBlocksArgs are those of RoundBlocks. Feedback is optional, and GlobalScale goes with NVFP4.
type RoundBlocksArgs struct {
	W, Importance, Feedback, GlobalScale Tensor
	Format                               string
	Block                                int
	Levels, Scales, Zeros, Losses        Tensor
}

// RoundBlocks searches for the scale of each block of the transposed weights w [K, N], and rounds the block.
// A block may be one longer than the format's, so that a further term of the loss can pose as a weight.
func RoundBlocks(host backend.Host, a *RoundBlocksArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	w, importance := c.input("w", &a.W), c.input("importance", &a.Importance)
	feedback, global := c.input("feedback", &a.Feedback), c.input("global_scale", &a.GlobalScale)
	levels, scales := c.result("levels", &a.Levels), c.result("scales", &a.Scales)
	zeros, losses := c.result("zeros", &a.Zeros), c.result("losses", &a.Losses)

	format, block := a.Format, a.Block
	job := quant.RoundBlocks{Format: quant.MXFP4 + quant.Format(choose("format", format, packedFormats)), Block: block}
	traits := job.Format.Traits()
	if block < 1 || traits.Block != 0 && block != traits.Block && block != traits.Block+1 {
		refuse("block is %d, which %s does not have", block, format)
	}
	w.needRank(onlySingle, 2, "[K, N]")
	w.needMultiple(0, block, "K")
	k, n := w.Shape[0], w.Shape[1]
	importance.needType(onlySingle)
	importance.needShape(w, nil, k)
	if feedback.present() {
		feedback.needType(onlySingle)
		feedback.needShape(w, []int{k}, block)
	}
	if traits.HasGlobal {
		global.needType(onlySingle)
		global.needShape(w, nil, n)
	} else if global.present() {
		refuse("global_scale was given, expected None for %s", format)
	}
	scaleTypes := onlySingle
	if traits.Scales == quant.HalfScales {
		scaleTypes = halves
	}
	levels.needResult(onlySingle, k, n)
	scales.needResult(scaleTypes, k/block, n)
	zeros.needResult(onlySingle, k/block, n)
	losses.needResult(onlySingle, k/block, n)
	if !c.ready() || w.empty() {
		return nil
	}
	job.W, job.Importance, job.Feedback, job.Global = c.view(w), c.view(importance), c.view(feedback), c.view(global)
	job.Levels, job.Scales, job.Zeros, job.Losses = c.view(levels), c.view(scales), c.view(zeros), c.view(losses)
	return c.backend.RoundBlocks(host, &job)
}
