"""One layer's weights in 4 bits, in the plain layout that checkpoints use."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_go import _api, _ops

FORMATS = ("mxfp4", "nvfp4", "awq")
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
NVFP4_RANGE = 6 * 448  # the largest code times the largest block scale

# NVFP4 W4A4's calibrated scale for activations, and compressed-tensors' reciprocal of the global scale as stored.
OPTIONAL = ("input_scale", "global_divisor")

Shapes = dict[str, tuple[tuple[int, ...], tuple[torch.dtype, ...]]]


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def round_up(n: int, d: int) -> int:
    return ceil_div(n, d) * d


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized. `group_size` counts for AWQ only."""

    format: str
    activations: bool = False
    group_size: int = 128

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"format is {self.format!r}, expected 'mxfp4', 'nvfp4' or 'awq'")
        if not isinstance(self.activations, bool):
            raise TypeError(f"activations is {self.activations!r}, expected True or False")
        if self.activations and self.format == "awq":
            raise ValueError("activations is True, but AWQ quantizes weights only: expected format 'mxfp4' or 'nvfp4'")
        if type(self.group_size) is not int or self.group_size < 1:
            raise ValueError(f"group_size is {self.group_size!r}, expected a positive int")
        if self.format != "awq":  # so that equal schemes compare equal
            object.__setattr__(self, "group_size", self.block)

    def __str__(self) -> str:
        return f"awq, groups of {self.block}" if self.format == "awq" else self.format + " W4A4" * self.activations

    @property
    def block(self) -> int:
        """How many weights of a row share a scale."""
        return {"mxfp4": 32, "nvfp4": 16, "awq": self.group_size}[self.format]

    def shapes(self, n: int, k: int) -> Shapes:
        """The shape and the possible dtypes of each tensor of `Packed`, for weights [n, k]."""
        blocks = ceil_div(k, self.block)
        if self.format == "awq":
            words = ceil_div(n, 8)
            return {
                "codes": ((k, words), (torch.int32,)),
                "scales": ((blocks, n), (torch.float16, torch.bfloat16)),
                "zeros": ((blocks, words), (torch.int32,)),
            }
        codes = (n, ceil_div(k, 2)), (torch.uint8,)
        if self.format == "mxfp4":
            return {"codes": codes, "scales": ((n, blocks), (torch.uint8,))}
        scales = (n, blocks), (torch.float8_e4m3fn,)
        return {"codes": codes, "scales": scales, "global_scale": ((), (torch.float32,))}


@dataclass(frozen=True)
class Packed:
    scheme: Scheme
    tensors: dict[str, Tensor]  # those of `Scheme.shapes`, and perhaps of OPTIONAL

    def decode(self, dtype: torch.dtype) -> Tensor:
        """The weights [N, K], bit for bit as their maker decodes them."""
        codes, scales = self.tensors["codes"], self.tensors["scales"]
        if self.scheme.format == "awq":
            return _api.awq_dequantize(codes, scales, self.tensors["zeros"]).T.to(dtype)
        if self.scheme.format == "mxfp4":
            return _api.dequantize(codes, scales, dtype)
        # The makers round the product of the two scales first. `dequantize_nvfp4` does not, and so breaks some ties
        # differently: one bf16 weight in a thousand.
        divisor = self.tensors.get("global_divisor")
        steps = scales.float() * self.tensors["global_scale"] if divisor is None else scales.float() / divisor
        return (_ops.decode_e2m1(codes).unflatten(1, (steps.shape[1], 16)) * steps[..., None]).flatten(1).to(dtype)

    def window(self, rows: range, columns: range) -> "Packed":
        """Part of the weights, which starts on a word and a block. Past their end, it holds zeros."""
        n0, k0, block = rows.start, columns.start, self.scheme.block
        if self.scheme.format == "awq":
            corners = {"codes": (k0, n0 // 8), "scales": (k0 // block, n0), "zeros": (k0 // block, n0 // 8)}
        else:
            corners = {"codes": (n0, k0 // 2), "scales": (n0, k0 // block)}
        shapes = self.scheme.shapes(len(rows), len(columns))
        cut = {name: _cut(self.tensors[name], corner, shapes[name][0]) for name, corner in corners.items()}
        return dataclasses.replace(self, tensors=self.tensors | cut)


def _cut(x: Tensor, corner: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    part = x[corner[0] : corner[0] + shape[0], corner[1] : corner[1] + shape[1]]
    if part.shape == shape:
        return part
    bits = part.view(torch.uint8) if x.element_size() == 1 else part  # torch cannot pad float8
    return pad(bits, (0, shape[1] - part.shape[1], 0, shape[0] - part.shape[0])).view(x.dtype)


def largest_magnitude(x: Tensor) -> float:
    """Without a copy of `x`. NaN if it holds one."""
    return torch.stack(torch.aminmax(x.detach())).abs().max().item() if x.numel() else 0.0


def nvfp4_global_scale(largest: float) -> Tensor:
    """ModelOpt's, moved by at most one ulp so that it survives compressed-tensors, which stores its reciprocal."""
    scale = torch.tensor(largest or NVFP4_RANGE, dtype=torch.float32, device="cpu") / NVFP4_RANGE
    return scale.clamp(min=2.0**-126).reciprocal().reciprocal()


def pack(weight: Tensor, scheme: Scheme, largest: float | None = None) -> Packed:
    """Rounds `weight` [N, K] to nearest. NVFP4's global scale is chosen for magnitudes up to `largest`."""
    n, k = weight.shape
    padding = (0, -k % scheme.block, 0, -n % 8 if scheme.format == "awq" else 0)
    weight = pad(weight.detach(), padding) if any(padding) else weight.detach()
    if scheme.format == "awq":
        codes, scales, zeros = _api.quantize_awq(weight, scheme.block)
        return Packed(scheme, {"codes": codes, "scales": scales, "zeros": zeros})
    if scheme.format == "mxfp4":
        codes, scales = _api.quantize(weight)
        return Packed(scheme, {"codes": codes.view(torch.uint8), "scales": scales.view(torch.uint8)})
    global_scale = nvfp4_global_scale(largest_magnitude(weight) if largest is None else largest).to(weight.device)
    codes, scales, _ = _api.quantize_nvfp4(weight, global_scale=global_scale)
    return Packed(scheme, {"codes": codes.view(torch.uint8), "scales": scales, "global_scale": global_scale})
