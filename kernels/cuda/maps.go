package cuda

import (
	"aiter_go/gpu"
	"aiter_go/quant"
)

// tensorMaps mirrors Maps in courier.cuh.
type tensorMaps struct{ codes, scales, zeros, out gpu.TensorMap }

func (maps *tensorMaps) fill(device *gpu.Device, job *quant.Gemm, rows, boxTokens int) error {
	codes, scales, zeros := weightTensors(&job.W, rows)
	var out gpu.Tensor
	if boxTokens > 0 {
		out = boxed(&job.Out, boxTokens, 128)
		out.Swizzled = true
	}
	targets := [...]*gpu.TensorMap{&maps.codes, &maps.scales, &maps.zeros, &maps.out}
	for i, tensor := range [...]gpu.Tensor{codes, scales, zeros, out} {
		if tensor.Address == 0 {
			continue
		}
		if err := device.MapTensor(tensor, targets[i]); err != nil {
			return err
		}
	}
	return nil
}

func boxed(m *quant.Matrix, rows, bytes int) gpu.Tensor {
	axis := gpu.Axis{Size: m.Rows, StrideBytes: m.RowStride * m.DType.Bytes(), Box: rows}
	return gpu.Tensor{
		Address: address(m.Data), RowBytes: m.Cols * m.DType.Bytes(), BoxBytes: bytes, Axes: [4]gpu.Axis{axis},
	}
}

// weightTensors have boxes of one span of `rows` rows, laid out as fp4_tiles.cuh and weights_awq.cuh read them.
func weightTensors(w *quant.Operand, rows int) (codes, scales, zeros gpu.Tensor) {
	if w.Format == quant.AWQ {
		codes = boxed(&w.Data, span, rows/2)
		along := func(step, size, box int) gpu.Axis {
			return gpu.Axis{Size: size, StrideBytes: step * 4 * w.Data.RowStride, Box: box}
		}
		codes.Axes, codes.Swizzled = [4]gpu.Axis{along(32, w.K/32, 4), along(4, 2, 2), along(1, 4, 4), along(8, 4, 4)}, true
		return codes, boxed(&w.Scales, 1, 2*rows), boxed(&w.Zeros, 1, rows/2)
	}

	codes, scales = boxed(&w.Data, rows, span/2), boxed(&w.Scales, rows, 16)
	if w.Shuffled { // 16 rows lie together, in lines of 128 bytes
		codes.RowBytes, codes.BoxBytes, codes.Swizzled = 128, 128, true
		codes.Axes[0] = gpu.Axis{Size: w.K / 16, StrideBytes: 128, Box: span / 16}
		codes.Axes[1] = gpu.Axis{Size: w.Rows / 16, StrideBytes: 8 * w.K, Box: rows / 16}
	}
	if w.ScalesShuffled {
		scales.RowBytes, scales.BoxBytes = 32*quant.RoundUp(w.Blocks(), quant.ScaleTileCols), 32*quant.ScaleTileCols
		scales.Axes[0] = gpu.Axis{Size: quant.CeilDiv(w.Rows, 32), StrideBytes: scales.RowBytes, Box: rows / 32}
	}
	return codes, scales, zeros
}
