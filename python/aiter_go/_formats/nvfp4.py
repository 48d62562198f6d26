"""NVFP4: an E4M3 number scales each block of 16, and an fp32 `global_scale` the whole."""

import torch
from torch import Tensor

from aiter_go import _api, _invariance, _ops
from aiter_go._formats.base import Geometry, Held, Shapes, Tensors, largest_magnitude
from aiter_go._formats.fp4 import ARGUMENT_NAMES, FP4

RANGE = 6 * 448  # the largest code times the largest block scale


class NVFP4(FP4):
    name = "nvfp4"
    block = 16
    scale_dtype = torch.float8_e4m3fn
    calibrated = True
    optional = ("input_scale", "global_divisor")  # the second is the global scale as compressed-tensors stored it
    number = 2
    activation_kinds = ("float", "packed")
    k_multiple = 16

    def shapes(self, n: int, k: int, block: int) -> Shapes:
        return super().shapes(n, k, block) | {"global_scale": ((), (torch.float32,))}

    def quantize(self, weight: Tensor, block: int, largest: float | None) -> Tensors:
        scale = global_scale_for(largest_magnitude(weight) if largest is None else largest).to(weight.device)
        codes, scales, _ = _api.quantize_nvfp4(weight, global_scale=scale)
        return {"codes": codes.view(torch.uint8), "scales": scales, "global_scale": scale}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        # The makers round the product of the two scales first. `dequantize_nvfp4` does not, and so breaks some ties
        # differently: one bf16 weight in a thousand.
        scales, divisor = tensors["scales"].float(), tensors.get("global_divisor")
        steps = scales * tensors["global_scale"] if divisor is None else scales / divisor
        values = _ops.decode_e2m1(tensors["codes"]).unflatten(1, (steps.shape[1], self.block))
        return (values * steps[..., None]).flatten(1).to(dtype)

    def has_finite_scales(self, tensors: Tensors) -> bool:
        return not (tensors["scales"].view(torch.uint8) & 0x7F == 0x7F).any()

    def held_shapes(self, layout: Geometry) -> Shapes:
        """The scales are held as bytes, because neither pickle nor gloo can carry float8."""
        shapes = super().held_shapes(layout)
        return shapes | {"scales": (shapes["scales"][0], (torch.uint8,))}

    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        return super().arrange(layout, tensors, dtype) | {"scales": tensors["scales"].view(torch.uint8)}

    def restore(self, layout: Geometry, held: Tensors) -> Tensors:
        return super().restore(layout, held) | {"scales": held["scales"].view(torch.float8_e4m3fn)}

    def round_rows(self, x: Tensor, input_scales: Tensor | None) -> Tensor:
        if input_scales is None:
            return _rounded(x, None)
        return (_rounded(x / input_scales, input_scales.new_ones(())) * input_scales).to(x.dtype)

    def product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None) -> Tensor:
        if layout.activations:
            x = _rounded(x, held.get("input_scale"))
        weights, overall = (held["codes"], held["scales"].view(torch.float8_e4m3fn)), held["global_scale"]
        return _ops.gemm(
            ARGUMENT_NAMES,
            x,
            None,
            *weights,
            flags=layout.flags,
            dtype=None,
            bias=bias,
            beta=1.0,
            global_scale=overall,
            precision=layout.precision,
        )


def global_scale_for(largest: float) -> Tensor:
    """ModelOpt's, moved by at most one ulp so that it survives compressed-tensors, which stores its reciprocal."""
    scale = torch.tensor(largest or RANGE, dtype=torch.float32, device="cpu") / RANGE
    return scale.clamp(min=2.0**-126).reciprocal().reciprocal()


def _rounded(x: Tensor, global_scale: Tensor | None) -> Tensor:
    """Without a calibrated scale, each call finds its own. Gradients pass straight through."""
    if global_scale is None and _invariance.is_on():
        raise ValueError("NVFP4 activations have no calibrated scale, expected one in the batch-invariant mode")
    codes, scales, found = _ops.quantize_nvfp4(x.detach(), global_scale)
    rounded = _ops.dequantize(codes, scales, found if global_scale is None else global_scale, 0, x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded
