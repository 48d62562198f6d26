"""QuantizedLinear and quantize_model on plain torch modules."""

import copy
import io
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import aiter_go
import reference as ref
from aiter_go import QuantizedLinear

SCHEMES = [("mxfp4", False), ("mxfp4", True), ("nvfp4", False), ("nvfp4", True), ("awq", False)]
every_scheme = pytest.mark.parametrize(("format", "activations"), SCHEMES)
BF16 = torch.bfloat16


def make(format, activations, device="cpu", n=64, k=256):
    linear = nn.Linear(k, n, dtype=BF16).to(device)
    return QuantizedLinear.from_linear(linear, format, activations=activations), ref.random_floats(5, k, device=device)


def rounded(x, format, global_scale=None):
    """What the reference quantizers make of x, in float64."""
    n, k = x.shape
    x = pad(x.detach(), (0, -k % 128, 0, -n % 8))
    if format == "mxfp4":
        return ref.decode_mxfp4(*ref.quantize_mxfp4(x))[:n, :k]
    if format == "nvfp4":
        return ref.decode_nvfp4(*ref.quantize_nvfp4(x, global_scale))[:n, :k]
    return ref.decode_awq(*ref.quantize_awq(x, 128, x.dtype)).T.double()[:n, :k]


@every_scheme
@pytest.mark.parametrize(("n", "k"), [(64, 256), (7, 45)])
def test_product_of_the_rounded_operands(device, format, activations, n, k):
    linear, x = nn.Linear(k, n, dtype=BF16).to(device), ref.random_floats(5, k, device=device)
    layer = QuantizedLinear.from_linear(linear, format, activations=activations)
    w64, x64 = rounded(linear.weight, format, layer.global_scale), rounded(x, format) if activations else x.double()
    if format == "nvfp4":
        x64 = x64.to(BF16).double()
    torch.testing.assert_close(layer.dequantize(torch.float32).double(), w64, rtol=2**-22, atol=0)
    y = layer(x[None])
    assert y.dtype == BF16 and y.is_contiguous()
    ref.assert_product(y[0], x64, w64, addend=linear.bias.detach())


@every_scheme
@pytest.mark.parametrize(("n", "k"), [(1, 1), (32, 250), (96, 288), (33, 512), (8, 48)])
def test_any_size(format, activations, n, k):
    layer, x = make(format, activations, n=n, k=k)
    want = (rounded(x, format) if activations else x.double()) @ layer.dequantize(torch.float32).double().T + layer.bias
    torch.testing.assert_close(layer(x).double(), want, rtol=0.01, atol=0.01)
    assert layer(x[0]).shape == (n,) and layer(x[:0]).shape == (0, n)
    with pytest.raises(ValueError, match=str(k)):
        layer(pad(x, (0, 2)))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "awq"])
@pytest.mark.parametrize(("n", "k"), [(192, 576), (32, 288), (64, 64), (2304, 768)])
def test_size(format, n, k):
    model = aiter_go.quantize_model(nn.Sequential(nn.Linear(k, n, bias=False)), format)
    assert sum(tensor.untyped_storage().nbytes() for tensor in model.state_dict().values()) <= 0.29 * 2 * n * k


@every_scheme
def test_copies(device, format, activations):
    layer, x = make(format, activations, device)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    fresh = QuantizedLinear(256, 64, device=device, dtype=BF16, format=format, activations=activations)
    assert not fresh(x).any()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    moved = copy.deepcopy(layer).cpu().to(device)
    for other in (fresh, moved, pickle.loads(pickle.dumps(layer))):
        ref.assert_same(other(x), layer(x))


@every_scheme
def test_casts_leave_the_weights(format, activations):
    layer, x = make(format, activations)
    weights, want = layer.dequantize(torch.float32), layer(x).float()
    for dtype in (torch.float16, torch.float32, BF16):
        assert layer.to(dtype).weight.dtype == layer.bias.dtype == layer(x.to(dtype)).dtype == dtype
        torch.testing.assert_close(layer(x.to(dtype)).float(), want, rtol=0.02, atol=0.02)
        ref.assert_same(layer.dequantize(torch.float32), weights)
    with torch.autocast("cpu", BF16):
        ref.assert_same(layer(x.float()), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == (5, 64)


def test_awq_state_keeps_the_dtype_of_its_scales():
    layer = QuantizedLinear.from_linear(nn.Linear(128, 32, dtype=torch.float16), "awq")
    fresh = QuantizedLinear(128, 32, dtype=BF16, format="awq")
    fresh.load_state_dict(layer.state_dict())
    ref.assert_same(fresh.dequantize(torch.float32), layer.dequantize(torch.float32))
    assert fresh(torch.full((1, 128), 1e6, dtype=BF16)).isfinite().all()


@every_scheme
def test_compile_and_gradients(device, format, activations):
    layer, x = make(format, activations, device)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        ref.assert_same(compiled(x), layer(x))
    layer(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(
        x.grad.float(), layer.dequantize(torch.float32).sum(0).expand(5, -1), rtol=0.02, atol=0.01
    )
    assert (layer.bias.grad == 5).all()


@pytest.mark.cuda
@every_scheme
@torch.no_grad()
def test_cuda_graph(format, activations):
    layer, x = make(format, activations, "cuda")
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    ref.assert_same(y, layer(x))


def test_weight_can_be_read_but_not_written():
    layer, x = make("mxfp4", False)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((64, 256), BF16, "cpu")
    ref.assert_same(x @ layer.weight.T, x @ layer.dequantize().T)
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: setattr(layer.weight, "data", x),
        layer.reset_parameters,
    ):
        with pytest.raises(RuntimeError, match="packed and cannot be changed"):
            write()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "awq"])
def test_zero_rows_and_layers(format):
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(32, 16)).requires_grad_(False)
    model[0].weight.fill_(0.001)[0] = 0
    model[1].weight.zero_()
    aiter_go.quantize_model(model, format)
    assert not model[0].dequantize()[0].any() and not model[1].dequantize().any()
    torch.testing.assert_close(model[0].dequantize()[1:], torch.full((15, 32), 0.001), rtol=0.03, atol=0)


def test_what_is_converted_and_why(capsys):
    model = nn.ModuleDict({name: nn.Linear(64, 32) for name in ("plain", "tied", "hooked", "wide")})
    model.update({"again": model.plain, "table": nn.Embedding(32, 64), "attention": nn.MultiheadAttention(32, 1)})
    model.update({"block": nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(8, 8)), "not_mlp": nn.Linear(8, 8)})})
    model.tied.weight = model.table.weight
    model.hooked.register_forward_hook(lambda *_: None)
    model.wide.double()
    assert aiter_go.quantize_model(model, skip="mlp") is model
    assert [name for name, m in model.named_modules() if isinstance(m, QuantizedLinear)] == ["plain", "block.not_mlp"]
    assert model.again is model.plain and model.tied.weight is model.table.weight
    assert capsys.readouterr().err.splitlines()[2:] == [
        "Skipped tied: tied to table",
        "Skipped hooked: hooks would be lost",
        "Skipped wide: weights of dtype torch.float64",
        "Skipped attention.out_proj: a NonDynamicallyQuantizableLinear, not a plain linear layer",
        "Skipped block.mlp.0: matched by 'mlp'",
    ]


def test_each_float_layer_is_freed_before_the_next_is_packed():
    class Watched(nn.Sequential):
        def __setattr__(self, name, value):
            if isinstance(value, QuantizedLinear):
                alive.append(sum(weight() is not None for weight in weights))
            super().__setattr__(name, value)

    model, alive = Watched(*(nn.Linear(32, 32) for _ in range(4))), []
    weights = [weakref.ref(layer.weight) for layer in model]
    aiter_go.quantize_model(model)
    assert alive == [4, 3, 2, 1]


@torch.no_grad()
def test_torch_encoder_layer_runs_the_packed_product():
    model = aiter_go.quantize_model(nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True), activations=True)
    x = torch.randn(1, 4, 32)
    torch.testing.assert_close(model.eval()(x), model.train()(x))


def test_nvfp4_scales_are_shared_and_calibrated():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("q_proj", "k_proj", "o_proj")}).requires_grad_(False)
    model.k_proj.weight[0, 0], x = 2688, torch.linspace(-1344, 5, 32)
    with pytest.warns(UserWarning, match="never ran k_proj, o_proj"):
        aiter_go.quantize_model(model, "nvfp4", activations=True, calibrate=lambda model: model.q_proj(x))
    assert model.q_proj.global_scale == model.k_proj.global_scale == 1 and model.o_proj.global_scale < 1e-3
    fresh = QuantizedLinear(32, 32, format="nvfp4", activations=True)
    fresh.load_state_dict(model.q_proj.state_dict())
    assert fresh.input_scale == 0.5
    ref.assert_same(fresh(4 * x), model.q_proj(4 * x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int4"}, ValueError, "format is 'int4'"),
        ({"format": "awq", "activations": True}, ValueError, "activations"),
        ({"format": "awq", "group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 64}, ValueError, "only 'awq'"),
        ({"activations": "no"}, TypeError, "activations is 'no'"),
        ({"skip": ["typo"]}, ValueError, "'typo', which matches no module"),
        ({"skip": 3}, TypeError, "skip is 3"),
        ({"calibrate": print}, ValueError, "calibrate"),
        ({}, ValueError, "1.weight holds nan"),
    ],
)
def test_a_refused_model_is_unchanged(options, error, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).requires_grad_(False)
    model[1].weight[3, 3] = torch.nan
    with pytest.raises(error, match=message):
        aiter_go.quantize_model(model, **options)
    assert {type(layer) for layer in model} == {nn.Linear}


def test_two_processes_equal_one():
    """parallel_layers.py also checks that importing the package leaves the optional libraries alone."""
    program = Path(__file__).parents[1] / "support" / "parallel_layers.py"
    local = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *local, program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("equal") == 2, done.stderr
