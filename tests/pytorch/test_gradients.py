"""Products pass gradients to x and bias. Every other gradient is refused or warned about."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import aiter_go
import calls
import products
import reference as ref
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4
from calls import BY_NAME, K, N


@products.each(lambda product: product.activations != "packed")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_x_goes_straight_through(device, product, dtype):
    (x, *weights), _, w64 = product.random(6, N, K, device, dtype)
    x = x.view(2, 3, K).requires_grad_()
    y = product.function(x, *weights)
    ref.assert_same(y.detach(), product.function(x.detach(), *weights))
    grad = ref.random_floats(2, 3, N, device=device, dtype=dtype)
    y.backward(grad)
    want = grad.double() @ w64
    assert x.grad.dtype == dtype
    torch.testing.assert_close(x.grad.double(), want, rtol=0, atol=want.abs().max().item() / 64)


def test_fp16_activations_with_weights_outside_their_range():
    x, q, _, _ = BY_NAME["weight_only_gemm"].tensors("cpu").values()
    scale, x = torch.full((N, K // 32), 127 + 17, dtype=torch.uint8), x.half().requires_grad_()
    aiter_go.weight_only_gemm(x, q, scale).backward(torch.full((5, N), 2.0**-17, dtype=torch.float16))
    assert torch.equal(x.grad.double(), ref.decode_e2m1(q).sum(0).expand(5, K))


@pytest.mark.parametrize("shape", [(N,), (1, N), (6, N), (2, 3, N)])
@pytest.mark.parametrize(("name", "beta"), [("gemm_a4w4", 2), ("weight_only_gemm", 1), ("awq_gemm", 1)])
def test_the_gradient_of_bias(device, name, beta, shape):
    call = BY_NAME[name]
    tensors, first = call.tensors(device, 6), call.parameters[0]
    bias = torch.zeros(shape, device=device, requires_grad=True)
    grad = calls.integers(2, 3, N).to(device)
    call(tensors | {first: tensors[first].view(2, 3, -1), "bias": bias})[0].backward(grad)
    want = beta * grad.float().view(6, N)
    assert torch.equal(bias.grad, (want.sum(0) if bias.numel() == N else want).view(shape))


def test_a_vector_and_a_global_scale_given_as_a_number():
    x, q, scale, _ = BY_NAME["weight_only_nvfp4"].tensors("cpu").values()
    x, bias = x[0].float().requires_grad_(), torch.zeros(1, N, requires_grad=True)
    aiter_go.weight_only_gemm(x, q, scale, global_scale=0.25, bias=bias).sum().backward()
    assert torch.equal(x.grad.double(), ref.decode_nvfp4(q, scale, 0.25).sum(0))
    assert torch.equal(bias.grad, torch.ones(1, N))


@pytest.mark.parametrize("name", ["a16wfp4_preshuffle", "weight_only_gemm", "awq_gemm"])
def test_compiled_and_checkpointed_gradients(name):
    call = BY_NAME[name]
    tensors = call.tensors("cpu")
    leaves = [tensors[name].requires_grad_() for name in ("x", "bias") if name in tensors]

    def loss():
        return call(tensors)[0].square().sum()

    want = torch.autograd.grad(loss(), leaves)
    calls.assert_same(torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(), leaves), want)
    calls.assert_same(torch.autograd.grad(checkpoint(loss, use_reentrant=False), leaves), want)
    torch.compiler.reset()


@calls.each()
@pytest.mark.filterwarnings("error")
def test_no_gradient_is_dropped_silently(call):
    tensors = call.tensors("cpu")
    for name in [name for name, tensor in tensors.items() if tensor.is_floating_point()]:
        leaf = tensors[name].clone().requires_grad_()
        try:
            sum(result.float().sum() for result in call(tensors | {name: leaf})).backward()
        except (RuntimeError, UserWarning) as complaint:
            assert "gradient" in str(complaint) and name in str(complaint)
        else:
            assert name in ("x", "bias", "topk_weights") and leaf.grad.any()
        with torch.no_grad():
            assert not any(result.grad_fn for result in call(tensors | {name: leaf}))


def test_a_quantizer_warns_and_cuts_the_graph():
    with pytest.warns(UserWarning, match="passes no gradient to weight"):
        packed = aiter_go.quantize_awq(torch.nn.Linear(128, 8).weight)
    assert not any(tensor.requires_grad for tensor in packed)


def test_a_compiled_program_fails_only_if_it_asks_for_a_missing_gradient():
    call = BY_NAME["awq_gemm"]
    tensors = call.tensors("cpu")
    want = call(tensors)
    tensors["scales"].requires_grad_()
    (y,) = torch.compile(call, backend="aot_eager", fullgraph=True)(tensors)
    calls.assert_same([y.detach()], want)
    with pytest.raises(RuntimeError, match="no gradient for scales"):
        y.sum().backward()
    torch.compiler.reset()


def test_forward_mode_is_refused():
    x, w, scales = BY_NAME["a16wfp4"].tensors("cpu").values()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        gemm_a16wfp4(forward_ad.make_dual(x, x.clone()), w, scales)


def test_torch_func_grad():
    x, w, scales = BY_NAME["a16wfp4"].tensors("cpu").values()
    gradient = torch.func.grad(lambda x: gemm_a16wfp4(x, w, scales, dtype=torch.float32).sum())
    for got in (gradient(x.float()), torch.vmap(gradient)(x.float())):
        assert torch.equal(got.double(), ref.decode_mxfp4(w, scales).sum(0).expand(5, K))


def test_the_gradient_of_a_shuffle_is_its_inverse():
    x, grad = torch.zeros(32, 16, requires_grad=True), torch.randn(32, 16)
    aiter_go.shuffle_weight(x).backward(ref.shuffle_weight(grad))
    assert torch.equal(x.grad, grad)


@calls.each(lambda call: call.output)
def test_autograd_notices_an_overwritten_output(call):
    tensors = call.tensors("cpu")
    loss = (torch.ones((), requires_grad=True) * tensors[call.output]).sum()
    call(tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
