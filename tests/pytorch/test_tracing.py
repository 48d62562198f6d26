"""Whatever watches or rewrites torch's operators sees ours, and gets eager's bits, shapes and strides."""

import shutil

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import aiter_go
import calls
import reference as ref
import stacks
from aiter_go import _ops
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4
from calls import BY_NAME, CALLS, N


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aiter_go":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@calls.each()
def test_meta_tensors(call):
    results = call(call.tensors("meta"))
    assert all(result.is_meta for result in results)
    assert calls.layouts(results) == calls.layouts(call(call.tensors("cpu")))


@calls.each()
def test_make_fx_keeps_the_operator(device, call):
    traced = make_fx(lambda tensors: call(tensors))(call.tensors(device))
    tensors = call.tensors(device)
    want = call.on_copies(tensors)
    calls.assert_same(traced(tensors), want)


def call_the_other_operators(device):
    """Those that are not in CALLS: a layer of experts, its gradient, and the search for scales."""
    up, down = (stacks.random_stack("mxfp4", 2, n, 64, device).weights for n in (128, 64))
    x, routing = calls.integers(5, 64).to(device), stacks.random_routing(5, 2, 2, device)
    aiter_go.fused_experts(x.clone().requires_grad_(), up, down, *routing).sum().backward()
    aiter_go.fused_experts(x, up, down, *routing)
    _ops.round_blocks(x.T.float().contiguous(), torch.ones(64, device=device), None, None, "mxfp4", 32, torch.float32)


def test_opcheck_of_every_operator(device):
    with Recorder() as recorder:
        call_the_other_operators(device)
        for call in CALLS:
            call(call.tensors(device))
    examples = dict(recorder.calls)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aiter_go::")}
    assert {op.name() for op in examples} == registered - {"aiter_go::refuse_gradient"}
    for op, args in examples.items():
        torch.library.opcheck(op, args, test_utils=["test_autograd_registration", "test_faketensor"])
        # The other two tests compare values, which torch cannot do in FP4 or FP8.
        tensors = torch.utils._pytree.tree_leaves((args, op(*args)))
        if not any(isinstance(t, torch.Tensor) and t.is_floating_point() and t.element_size() == 1 for t in tensors):
            torch.library.opcheck(op, args, test_utils=["test_schema", "test_aot_dispatch_dynamic"])


def test_every_function_compiles_once_for_any_number_of_rows(device):
    def everything(arguments):
        return [call(tensors) for call, tensors in zip(CALLS, arguments, strict=True)]

    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, m in [("default", 5), ("fail_on_recompile", 7)]:
        arguments = [call.tensors(device, m) for call in CALLS]
        want = [call.on_copies(tensors) for call, tensors in zip(CALLS, arguments, strict=True)]
        with torch.compiler.set_stance(stance):
            for got_one, want_one in zip(compiled(arguments), want, strict=True):
                calls.assert_same(got_one, want_one)


def test_inductor_with_fp4_and_e8m0_tensors(device):
    if device == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs g++")

    def layer(x, w, w_scale, out):
        q, scale = aiter_go.quantize(x, shuffle=True)
        return q, scale, aiter_go.gemm_a4w4(q, w, scale, w_scale), aiter_go.gemm_a4w4(q, w, scale, w_scale, out=out)

    w, w_scale = aiter_go.quantize(calls.integers(N, 192).to(device), shuffle=True)
    compiled = torch.compile(layer, fullgraph=True)
    for m in (33, 257):
        x, out = calls.integers(m, 192).to(device), torch.zeros(m + 2, N, device=device)
        got = compiled(x, w, w_scale, out)
        assert got[3].data_ptr() == out.data_ptr()
        calls.assert_same(got, layer(x, w, w_scale, torch.zeros_like(out)))


def test_a_compiled_call_names_a_bad_argument():
    x, w, scales = BY_NAME["a16wfp4"].tensors("cpu").values()
    with pytest.raises(Exception, match=r"w_scales has shape \[63, 8\], expected \[64, 8\]"):
        torch.compile(gemm_a16wfp4, backend="eager", fullgraph=True)(x, w, scales[1:])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        _, self.w, self.scales = BY_NAME["a16wfp4"].tensors("cpu").values()

    def forward(self, x):
        return gemm_a16wfp4(x, self.w, self.scales)


def test_export_with_a_number_of_rows_that_depends_on_data():
    class Routed(Layer):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    layer, x = Routed(), calls.integers(40, calls.K)
    exported = torch.export.export(layer, (x[:9],), dynamic_shapes=[{0: torch.export.Dim("m")}])
    ref.assert_same(exported.module()(x), layer(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace_keeps_the_operator():
    layer, x = Layer(), calls.integers(5, calls.K)
    ref.assert_same(torch.jit.trace(layer, torch.zeros_like(x))(x), layer(x))


def test_vmap_and_functionalize():
    layer, x = Layer(), calls.integers(3, 5, calls.K)
    ref.assert_same(torch.vmap(layer)(x), layer(x))
    ref.assert_same(torch.func.functionalize(layer)(x), layer(x))


def test_function_modes_see_the_operator():
    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    layer, x, seen = Layer(), calls.integers(5, calls.K), []
    with Watcher():
        layer(x)
    assert torch.ops.aiter_go.gemm.default in seen


def test_the_default_device_does_not_move_a_result(device):
    for call in CALLS:
        tensors = call.tensors(device)
        want = call.on_copies(tensors)
        with torch.device("meta"):
            got = call(tensors)
        calls.assert_same(got, want)


def test_subclasses():
    class Tagged(torch.Tensor):
        pass

    layer, a, b = Layer(), calls.integers(5, calls.K), calls.integers(5, calls.K)
    tagged, both = layer(a.as_subclass(Tagged)), layer(TwoTensor(a, b))
    assert type(tagged) is Tagged
    calls.assert_same([tagged.as_subclass(torch.Tensor), both.a, both.b], [layer(a), layer(a), layer(b)])


def test_lazy_negation_and_conjugation_are_applied(device):
    z = torch.randn(16, 64, dtype=torch.complex64).to(device)
    assert z.conj().imag.is_neg()
    calls.assert_same(aiter_go.quantize(z.conj().imag), aiter_go.quantize(-z.imag))
    assert torch.equal(aiter_go.shuffle_weight(z.conj()), aiter_go.shuffle_weight(z).conj().resolve_conj())


def test_inference_mode(device):
    for call in CALLS:
        with torch.inference_mode():
            tensors = call.tensors(device)
        want = call.on_copies(tensors)
        with torch.inference_mode():
            got = call(tensors)
        assert all(result.is_inference() for result in got)
        calls.assert_same(got, want)
