"""One good call of every public function, for the tests that hold all of them to the same rule.

The operands are small integers and powers of two. Every sum is then exact, so the bits of a product depend on no
kernel, stride or device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._pytree import tree_leaves

import aiter_go
import reference as ref
from aiter_go.ops.shuffle import shuffle_scale
from aiter_go.ops.triton.activation import act_mul_and_mxfp4_quant
from aiter_go.ops.triton.gemm.basic import gemm_a16wfp4 as a16
from aiter_go.ops.triton.gemm.basic import gemm_afp4wfp4 as afp4
from aiter_go.ops.triton.gemm.basic.gemm_a8wfp4 import gemm_a8wfp4
from aiter_go.ops.triton.gemm.basic.gemm_afp4wfp4_pre_quant_atomic import gemm_afp4wfp4_pre_quant
from aiter_go.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4
from aiter_go.ops.triton.gemm.batched.batched_gemm_afp4wfp4 import batched_gemm_afp4wfp4
from aiter_go.ops.triton.quant import dynamic_mxfp4_quant, fused_rms_mxfp4_quant
from aiter_go.utility import fp4_utils

N, K = 64, 256
OUTPUTS = ("out", "Out", "y")


def integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-4, 5, shape).to(dtype)


def _bytes(*shape, low=0, high=255):
    return ref.random_bytes(*shape, device="cpu", low=low, high=high)


def _mx_scales(rows):
    return _bytes(rows, K // 32, low=126, high=128)


def _nv_scales(*shape):
    return (2.0 ** torch.randint(-1, 2, shape)).to(torch.float8_e4m3fn)


OPERANDS = {
    "floats": lambda m: integers(m, K),
    "codes": lambda m: _bytes(m, K // 2),
    "scales": _mx_scales,
    "shuffled_scales": lambda m: _mx_scales(ref.round_up(m, 32)),
    "nv_scales": lambda m: _nv_scales(m, K // 16),
    "w_floats": lambda m: integers(N, K),
    "w": lambda m: _bytes(N, K // 2),
    "w_grouped": lambda m: _bytes(N // 16, 8 * K),
    "w_scales": lambda m: _mx_scales(N),
    "w_nv_scales": lambda m: _nv_scales(N, K // 16),
    "global": lambda m: torch.tensor([0.5]),
    "qweight": lambda m: _bytes(K, N // 2).view(torch.int32),
    "awq_scales": lambda m: (2.0 ** torch.randint(-1, 2, (2, N))).bfloat16(),
    "qzeros": lambda m: _bytes(2, N // 2).view(torch.int32),
    "bias": lambda m: integers(N),
    "gain": lambda m: integers(K),
    "out": lambda m: integers(m, N),
    "up": lambda m: _bytes(2, N, K // 2),
    "up_scales": lambda m: _mx_scales(2 * N).view(2, N, -1),
    "ids": lambda m: torch.randint(2, (m, 2), dtype=torch.int32),
    "routing_weights": lambda m: 2.0 ** torch.randint(-1, 2, (m, 2)),
    "batched_codes": lambda m: _bytes(2, m, K // 2).permute(1, 2, 0),
    "batched_scales": lambda m: _nv_scales(2, m, K // 16).permute(1, 2, 0),
    "fp8": lambda m: integers(m, K, dtype=torch.float8_e4m3fn),
    "row_factors": lambda m: 2.0 ** torch.randint(-1, 2, (m, 1)),
    "two_floats": lambda m: integers(2, m, K),
    "two_codes": lambda m: _bytes(2, m, K // 2),
    "two_scales": lambda m: _mx_scales(2 * m).view(2, m, K // 32),
    "two_outs": lambda m: integers(2, m, N),
    "batched_out": lambda m: integers(m, 1, 2, dtype=torch.float32),
}


@dataclass
class Call:
    name: str
    function: Callable
    operands: str  # words of the form parameter:kind, with a kind from OPERANDS
    options: dict = field(default_factory=dict)

    @property
    def parameters(self):
        return [word.partition(":")[0] for word in self.operands.split()]

    @property
    def output(self):
        return next((name for name in self.parameters if name in OUTPUTS), None)

    def tensors(self, device, m=5):
        words = (word.split(":") for word in self.operands.split())
        return {name: OPERANDS[kind](m).to(device) for name, kind in words}

    def __call__(self, tensors, **options):
        """Returns the results as a list of tensors."""
        results = self.function(**tensors, **{**self.options, **options})
        return [result for result in tree_leaves(results) if result is not None]

    def on_copies(self, tensors):
        """Leaves the output, which some calls add to, as it was."""
        return self({name: tensor.clone() for name, tensor in tensors.items()})


def _grouped_gemm(x, q, scale, topk_ids, topk_weights):
    return aiter_go.grouped_gemm(x, aiter_go.ExpertWeights(q, scale), topk_ids, topk_weights, activation="relu2")


_A4W4 = "A:codes B:w A_scale:shuffled_scales B_scale:w_scales"
_AWQ = "qweight:qweight scales:awq_scales qzeros:qzeros"
_GEMV = "a:batched_codes b:batched_codes sfa:batched_scales sfb:batched_scales"
_NORM = "x1:floats x1_weight:gain"

CALLS = [
    Call("quantize", aiter_go.quantize, "x:floats"),
    Call("quantize_shuffled", aiter_go.quantize, "x:floats", {"shuffle": True}),
    Call("dequantize", aiter_go.dequantize, "q:codes scale:scales"),
    Call("quantize_nvfp4", aiter_go.quantize_nvfp4, "x:floats"),
    Call("quantize_nvfp4_given", aiter_go.quantize_nvfp4, "x:floats global_scale:global"),
    Call("dequantize_nvfp4", aiter_go.dequantize_nvfp4, "q:codes scale:nv_scales global_scale:global"),
    Call("quantize_awq", aiter_go.quantize_awq, "weight:w_floats"),
    Call("awq_dequantize", aiter_go.awq_dequantize, _AWQ),
    Call("e8m0_shuffle", aiter_go.e8m0_shuffle, "scale:scales"),
    Call("e8m0_unshuffle", aiter_go.e8m0_unshuffle, "scale:shuffled_scales", {"rows": 3, "cols": 7}),
    Call("shuffle_weight", aiter_go.shuffle_weight, "x:w"),
    Call("unshuffle_weight", aiter_go.unshuffle_weight, "x:w"),
    Call("gemm_a4w4", aiter_go.gemm_a4w4, _A4W4 + " bias:bias", {"alpha": 0.5, "beta": 2.0}),
    Call("weight_only_gemm", aiter_go.weight_only_gemm, "x:floats q:w scale:w_scales bias:bias"),
    Call("weight_only_nvfp4", aiter_go.weight_only_gemm, "x:floats q:w scale:w_nv_scales global_scale:global"),
    Call("awq_gemm", aiter_go.awq_gemm, f"x:floats {_AWQ} bias:bias"),
    Call("gated_gemm", aiter_go.weight_only_gemm, "x:floats q:w scale:w_scales bias:bias", {"activation": "relu2"}),
    Call("grouped_gemm", _grouped_gemm, "x:floats q:up scale:up_scales topk_ids:ids topk_weights:routing_weights"),
    Call("nvfp4_gemv", aiter_go.nvfp4_gemv, _GEMV),
    Call("nvfp4_gemv_out", aiter_go.nvfp4_gemv, _GEMV + " out:batched_out"),
    Call("gemm_a4w4_asm", aiter_go.gemm_a4w4_asm, _A4W4 + " out:out"),
    Call("blockscale", aiter_go.gemm_a4w4_blockscale, "XQ:codes WQ:w x_scale:shuffled_scales w_scale:w_scales Out:out"),
    Call("a16wfp4", a16.gemm_a16wfp4, "x:floats w:w w_scales:w_scales"),
    Call("a16wfp4_preshuffle", a16.gemm_a16wfp4_preshuffle, "x:floats w:w_grouped w_scales:w_scales"),
    Call("pre_quant", gemm_afp4wfp4_pre_quant, "x:floats w:w w_scales:w_scales y:out"),
    Call("afp4wfp4", afp4.gemm_afp4wfp4, "x:codes w:w x_scales:scales w_scales:w_scales"),
    Call(
        "afp4wfp4_scales",
        afp4.gemm_afp4wfp4_preshuffled_scales,
        "x:codes w:w x_scales:shuffled_scales w_scales:w_scales y:out",
    ),
    Call(
        "afp4wfp4_preshuffle",
        afp4.gemm_afp4wfp4_preshuffle,
        "x_fp4:codes w_preshuf:w_grouped x_scales:scales w_scales:w_scales",
    ),
    Call("a8wfp4", gemm_a8wfp4, "x:fp8 w:w x_scales:row_factors w_scales:w_scales", {"y": None}),
    Call("a8wfp4_out", gemm_a8wfp4, "x:fp8 w:w y:out x_scales:row_factors w_scales:w_scales"),
    Call("batched_a16wfp4", batched_gemm_a16wfp4, "x:two_floats w:up w_scales:up_scales", {"transpose_bm": True}),
    Call(
        "batched_afp4wfp4", batched_gemm_afp4wfp4, "x:two_codes w:up x_scales:two_scales w_scales:up_scales y:two_outs"
    ),
    Call("dynamic_mxfp4_quant", dynamic_mxfp4_quant, "x:floats"),
    Call("fp4_utils_quant", fp4_utils.dynamic_mxfp4_quant, "x:floats"),
    Call("torch_quant", aiter_go.per_1x32_f4_quant, "x:floats"),
    Call("hip_quant", aiter_go.per_1x32_f4_quant_hip, "x:floats"),
    Call("triton_quant", aiter_go.per_1x32_f4_quant_triton, "x:floats"),
    Call("shuffle_scale", shuffle_scale, "src:scales"),
    Call("f32_to_mxfp4", fp4_utils.f32_to_mxfp4, "x:floats"),
    Call("mxfp4_to_f32", fp4_utils.mxfp4_to_f32, "x:codes"),
    Call("e8m0_to_f32", fp4_utils.e8m0_to_f32, "scale_e8m0_biased:scales"),
    Call("rms", fused_rms_mxfp4_quant, _NORM, {"x1_epsilon": 1e-6}),
    Call(
        "rms_with_everything",
        fused_rms_mxfp4_quant,
        _NORM + " x2:out x2_weight:bias res1:floats",
        {"x1_epsilon": 1e-6, "shuffle": True, "output_unquantized_inp1": True},
    ),
    Call("act_mul", act_mul_and_mxfp4_quant, "x:floats", {"activation": "silu"}),
]
BY_NAME = {call.name: call for call in CALLS}


def each(condition=lambda call: True):
    """Runs a test once for each `call` that meets the condition."""
    return pytest.mark.parametrize("call", [call for call in CALLS if condition(call)], ids=lambda call: call.name)


def layouts(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def assert_same(got, want):
    assert layouts(got) == layouts(want)
    for got_one, want_one in zip(got, want, strict=True):
        ref.assert_same(got_one, want_one)
