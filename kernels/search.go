package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

var packedFormats = []string{quant.MXFP4.String(), quant.NVFP4.String(), quant.AWQ.String()}

// Rounded is where RoundBlocks writes.
type Rounded struct{ Levels, Scales, Zeros, Losses Tensor }

// RoundBlocks searches for the scale of each block of the transposed weights w [K, N], and rounds the block: see
// quant.RoundBlocks. Feedback is optional, and global goes with NVFP4.
func RoundBlocks(host backend.Host, w, importance, feedback, global *Tensor, format string, block int, out *Rounded) (err error) {
	c := begin(host)
	defer c.end(&err)
	w, importance = c.input("w", w), c.input("importance", importance)
	feedback, global = c.input("feedback", feedback), c.input("global_scale", global)
	levels, scales := c.result("levels", &out.Levels), c.result("scales", &out.Scales)
	zeros, losses := c.result("zeros", &out.Zeros), c.result("losses", &out.Losses)

	job := quant.RoundBlocks{Format: quant.MXFP4 + quant.Format(choose("format", format, packedFormats)), Block: block}
	traits := job.Format.Traits()
	if block < 1 || traits.Block != 0 && block != traits.Block {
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
