"""The kernels of `optimize`, and how the modules that they stand in for are recognised."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("triton")

import decoders  # noqa: E402
from aiter_go._integrations.optimize import cpu_kernels, decoder, fused  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def modeling(kind):
    return importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request):
    return request.param


@pytest.fixture
def kernels():
    return importlib.import_module("aiter_go._integrations.optimize.kernels")


@pytest.mark.skipif(INTERPRETED, reason="this is that process")
def test_the_kernels_in_tritons_interpreter():
    """Which has to be chosen before Triton is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "test_kernel_"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "passed" in done.stdout


@pytest.mark.parametrize("width", [24, 5000])
def test_kernel_norm(kernels, where, width):
    weight = torch.randn(width, device=where)
    heads = torch.randn(2, 2, 4 * width, device=where)[..., width:].unflatten(-1, (3, width))
    for x in (heads, heads.transpose(1, 2), heads[:, :, 0], heads[0, 0].T.contiguous().T):
        want = torch.nn.functional.rms_norm(x, (width,), weight + 1, 0.1)
        torch.testing.assert_close(kernels.rms_norm(x, weight, 0.1, 1.0), want)
    x, addend = heads[:, :, 0], heads[:, :, 1]
    want = x + addend, torch.nn.functional.rms_norm(x + addend, (width,), weight, 0.1)
    torch.testing.assert_close(kernels.add_and_norm(x, addend, weight, 0.1, 0.0), want)


@pytest.mark.parametrize(("experts", "count", "renormalize"), [(128, 8, True), (60, 4, False), (3, 3, True)])
def test_kernel_route(kernels, where, experts, count, renormalize):
    logits = torch.randn(3, experts, device=where) * 3
    logits[1] = logits[1].round() - 20.5  # ties, which the lowest number wins
    logits[2, 1] = -torch.inf
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    torch.testing.assert_close(kernels.route(logits, count, renormalize, torch.float32), (weights, ids))
    _, ids = kernels.route(torch.full_like(logits[:1], torch.nan), count, renormalize, torch.float32)
    assert ids.tolist() == [list(range(count))]


@pytest.mark.parametrize(("kind", "table", "turned"), [("llama", 24, 24), ("phi3", 12, 12), ("gpt_oss", 12, 24)])
def test_kernel_rotation(kernels, where, kind, table, turned):
    q, k, _ = torch.randn(2, 3, 15, 24, device=where).transpose(1, 2).split([9, 3, 3], 1)
    for batch in (1, 2):
        cos, sin = torch.randn(2, batch, 3, table, device=where)
        want = modeling(kind).apply_rotary_pos_emb(q, k, cos, sin)
        torch.testing.assert_close(kernels.rotate(q, k, cos, sin, turned), want)


def test_kernel_cache_write(kernels, where):
    k, v = torch.randn(2, 3, 1, 40, device=where).split([24, 16], -1)
    caches = [torch.randn(2, 3, 5, width, device=where) for width in (24, 16)]
    want = [
        cache.index_copy(2, torch.tensor([2], device=where), new) for cache, new in zip(caches, (k, v), strict=True)
    ]
    kernels.write(k, v, *caches, torch.tensor(7, device=where))
    torch.testing.assert_close(caches, want, rtol=0, atol=0)


@pytest.mark.parametrize("function", fused.GATE_FUNCTIONS)
def test_kernel_gate(kernels, where, function):
    x = 3 * torch.randn(2, 1, 2 * 1100, device=where)
    x[0, 0, :2] = torch.tensor([-300.0, 300.0])
    torch.testing.assert_close(kernels.gate(x, function), fused.gate(x, function), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "format", "more"),
    [
        ("gemma3_text", None, {"add_and_norm", "gate"}),
        ("phi3", None, {"add_and_norm", "gate"}),
        ("qwen3_moe", "nvfp4", {"add_and_norm", "route"}),
    ],
)
def test_kernel_calls_of_a_model(kernels, where, kind, format, more, monkeypatch):
    monkeypatch.setattr(decoder, "fused_kernels", lambda device, say: kernels)
    called = set()
    for name in ("rms_norm", "add_and_norm", "rotate", "write", "gate", "route"):
        kernel = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *a, name=name, f=kernel, **k: called.add(name) or f(*a, **k))
    fast, plain = decoders.pair(decoders.model(kind, format, where))
    assert decoders.errors(fast, plain, decoders.prompts(where, [2]), 2).max() < 1e-4
    assert called == {"rms_norm", "rotate", "write"} | more


def test_kernel_calls_of_a_model_that_computes_with_its_residual(kernels, where, monkeypatch):
    class Scaled(modeling("llama").LlamaDecoderLayer):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) * 2

    monkeypatch.setattr(decoder, "fused_kernels", lambda device, say: kernels)
    model = decoders.model("llama", None, where)
    model.model.layers[0].__class__ = Scaled
    assert decoders.errors(*decoders.pair(model), decoders.prompts(where, [2]), 2).max() < 1e-4


@pytest.mark.parametrize("width", [24, 25, 5000])
def test_the_cpus_norm(width):
    test_kernel_norm(cpu_kernels, "cpu", width)


def test_the_cpus_norm_of_float64():
    x, weight = torch.randn(3, 24, dtype=torch.float64), torch.randn(24, dtype=torch.float64)
    want = torch.nn.functional.rms_norm(x, (24,), weight, 0.1)
    torch.testing.assert_close(cpu_kernels.rms_norm(x, weight, 0.1, 0.0), want)


@pytest.mark.parametrize(("kind", "table", "turned"), [("llama", 24, 24), ("phi3", 12, 12), ("gpt_oss", 12, 24)])
def test_the_cpus_rotation(kind, table, turned):
    test_kernel_rotation(cpu_kernels, "cpu", kind, table, turned)


def test_the_cpus_cache_write():
    test_kernel_cache_write(cpu_kernels, "cpu")


def test_the_cpus_kernels_are_called(monkeypatch):
    called = set()
    for name in cpu_kernels.__all__:
        kernel = getattr(cpu_kernels, name)
        monkeypatch.setattr(cpu_kernels, name, lambda *a, name=name, f=kernel, **k: called.add(name) or f(*a, **k))
    fast, plain = decoders.pair(decoders.model("gemma3_text", None, "cpu"))
    assert decoders.errors(fast, plain, decoders.prompts("cpu", [2]), 2).max() < 1e-4
    assert called == set(cpu_kernels.__all__)


@pytest.mark.parametrize(
    ("kind", "name", "dtype", "formula"),
    [
        ("llama", "LlamaRMSNorm", torch.bfloat16, (1e-3, 0.0)),
        ("llama", "LlamaRMSNorm", torch.float32, None),  # whose result would be fp32
        ("gpt_oss", "GptOssRMSNorm", torch.float32, (1e-3, 0.0)),
        ("gemma3", "Gemma3RMSNorm", torch.bfloat16, (1e-3, 1.0)),
        ("cohere", "CohereLayerNorm", torch.bfloat16, None),  # which takes the mean off
    ],
)
def test_norms_are_recognised(kind, name, dtype, formula):
    assert fused.norm_formula(getattr(modeling(kind), name)(64, 1e-3).to(dtype), torch.bfloat16) == formula


@pytest.mark.parametrize(
    ("kind", "table", "turned"), [("llama", 32, 32), ("phi3", 16, 16), ("gpt_oss", 16, 32), ("cohere", 32, None)]
)
def test_rotations_are_recognised(kind, table, turned):
    assert fused.Rotation(modeling(kind).apply_rotary_pos_emb, None)._columns_turned(32, table) == turned


@pytest.mark.parametrize(
    ("activation", "function"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("gelu_10", None), ("relu", None)],
)
def test_gates_are_recognised(activation, function):
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, hidden_act=activation)
    assert fused.gate_function(modeling("llama").LlamaMLP(config), ("gate_proj", "up_proj")) == function


@pytest.mark.parametrize(
    ("kind", "name", "changes", "formula"),
    [
        ("mixtral", "MixtralTopKRouter", {}, (2, True, torch.float32)),
        ("gpt_oss", "GptOssTopKRouter", {}, (4, True, torch.bfloat16)),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}, (8, True, torch.bfloat16)),
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": False}, (8, False, torch.bfloat16)),
        ("deepseek_v3", "DeepseekV3TopkRouter", {}, None),  # sigmoids, in groups
    ],
)
def test_routers_are_recognised(kind, name, changes, formula):
    router = getattr(modeling(kind), name)(transformers.AutoConfig.for_model(kind, **changes))
    assert fused.router_formula(router.bfloat16(), torch.bfloat16) == formula
