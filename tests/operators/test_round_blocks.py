"""The operator under the methods "search" and "gptq"."""

import pytest
import torch

import reference as ref
from aiter_go import _ops
from aiter_go._formats import Packed, Scheme
from aiter_go._quantize.rounding import Factors, Rounder

SCHEMES = [
    ("mxfp4", 32, torch.float32),
    ("nvfp4", 16, torch.float32),
    ("awq", 24, torch.bfloat16),
    ("awq", 128, torch.float16),
]
each_scheme = pytest.mark.parametrize(("format", "block", "dtype"), SCHEMES)
E2M1 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def operands(format, block, n, feedback=True):
    k = 3 * block
    global_scale = torch.full((n,), 4 / 1536) if format == "nvfp4" else None
    return torch.randn(k, n), torch.rand(k) ** 4, torch.randn(k, block) / block if feedback else None, global_scale


def run(tensors, device, *options):
    return [x.cpu() for x in _ops.round_blocks(*(x if x is None else x.to(device) for x in tensors), *options)]


def decode(levels, scales, global_scale):
    steps = scales.double() * (1 if global_scale is None else global_scale)
    return levels * steps.repeat_interleave(len(levels) // len(steps), 0)


def correlated(k):
    x = torch.randn(4 * k, k) @ (torch.eye(k) + torch.randn(k, k) / 4) * torch.rand(k)
    return x.T @ x / len(x) + 0.01 * torch.eye(k)


@each_scheme
@pytest.mark.parametrize("feedback", [False, True])
def test_each_level_is_nearest_to_its_target(device, format, block, dtype, feedback):
    w, importance, factors, global_scale = tensors = operands(format, block, 70, feedback)
    levels, scales, zeros, losses = run(tensors, device, format, block, dtype)
    rounded = decode(levels, scales, global_scale)
    targets = w.double()
    if feedback:
        targets += (factors.double().view(3, block, block).tril(-1) @ (w - rounded).view(3, block, -1)).flatten(0, 1)
    grid = torch.arange(16) - zeros.repeat_interleave(block, 0)[..., None] if format == "awq" else E2M1
    values = grid * decode(torch.ones_like(levels), scales, global_scale)[..., None]
    assert (levels[..., None] == grid).any(-1).all()
    assert ((targets - rounded).abs() <= (targets[..., None] - values).abs().amin(-1) + 1e-5).all()
    want = (importance[:, None] * (targets - rounded) ** 2).view(3, block, -1).sum(1)
    torch.testing.assert_close(losses.double(), want, rtol=1e-3, atol=1e-7)


@each_scheme
def test_search_never_loses_to_nearest(device, format, block, dtype):
    w, importance, _, _ = tensors = operands(format, block, 64, False)
    w.copy_(w.to(dtype))
    nearest = Packed.nearest(w.T.to(dtype), Scheme(format, False, block), 7.0)
    if format == "awq":
        exact = (
            ref.unpack_awq(nearest.tensors["codes"])
            - ref.unpack_awq(nearest.tensors["zeros"]).repeat_interleave(block, 0).double()
        )
        plain = decode(exact, nearest.tensors["scales"], None)
    else:
        plain = nearest.decode(torch.float32).T
    theirs = (importance[:, None] * (w - plain) ** 2).view(3, block, -1).sum(1)
    ours = run(tensors, device, format, block, dtype)[3]
    assert (ours <= theirs * 1.001).all()
    assert ours.sum() < theirs.sum() * (0.99 if format == "mxfp4" else 0.8)


@pytest.mark.cuda
@each_scheme
@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("n", [1, 77, 30000])
def test_cuda_gives_the_bits_of_the_cpu(format, block, dtype, feedback, n):
    w, *others = operands(format, block, n, feedback)
    w *= 2.0 ** torch.randint(-140, 126, (n,)).where(torch.rand(n) < 0.5, 0)
    w[:block, ::5], w[block, 1::7], w[-1, 2::9] = 0, torch.nan, -torch.inf
    got, want = (run([w.T.contiguous().T, *others], device, format, block, dtype) for device in ("cuda", "cpu"))
    for one, other in zip(got, want, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@each_scheme
def test_a_block_that_is_not_finite_gets_a_nan_scale(device, format, block, dtype):
    tensors = operands(format, block, 4)
    tensors[0][0, 0], tensors[0][block, 1], tensors[0][:, 2] = torch.nan, -torch.inf, 0
    levels, scales, _, _ = run(tensors, device, format, block, dtype)
    assert scales.isnan().nonzero().tolist() == [[0, 0], [1, 1]]
    assert not levels[:, 2].any()


@each_scheme
@pytest.mark.parametrize("k", [100, 640])
def test_gptq_reports_the_true_loss_and_packs_what_it_chose(device, format, block, dtype, k):
    w, hessian, scheme = torch.randn(k, 20), correlated(k), Scheme(format, False, block)
    global_scale = torch.tensor(4 / 1536) if format == "nvfp4" else None
    rounder = Rounder(scheme, dtype, global_scale and global_scale.to(device).expand(20))

    def loss(rounded):
        errors = w - decode(rounded.levels.cpu(), rounded.scales.cpu(), global_scale)[:k]
        return (errors * (hessian.double() @ errors)).sum().item()

    rounded = rounder.gptq(w.to(device), Factors.of(hessian.to(device), block))
    assert rounded.losses.sum().item() == pytest.approx(loss(rounded), rel=1e-3)
    assert loss(rounded) < 0.7 * loss(rounder.search(w.to(device), hessian.diagonal().to(device)))

    tensors = {role: x.cpu() for role, x in scheme.spec.encode(*rounded[:3]).items()}
    packed = Packed(scheme, tensors | ({"global_scale": global_scale} if global_scale else {}))
    want = decode(rounded.levels.cpu(), rounded.scales.cpu(), global_scale).T.to(dtype)
    torch.testing.assert_close(packed.decode(dtype)[:20], want, rtol=1e-6, atol=0)


def test_an_indefinite_hessian_has_no_factors(device):
    assert Factors.of(torch.ones(32, 32, device=device) - torch.eye(32, device=device) / 2, 16) is None


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(40, 4), "K to be a multiple of 16"),
        (0, torch.zeros(48, 4).bfloat16(), "w has dtype bfloat16"),
        (1, torch.zeros(47), r"importance has shape \[47\], expected \[48\]"),
        (2, torch.zeros(48, 32), r"feedback has shape \[48, 32\], expected \[48, 16\]"),
        (3, None, "global_scale is None"),
        (3, torch.ones(3), r"global_scale has shape \[3\], expected \[4\]"),
        (4, "int3", "format is"),
        (5, 8, "block is 8"),
        (5, 0, "block is 0"),
        (6, torch.float16, "scales has dtype float16"),
    ],
)
def test_bad_arguments(position, value, message):
    args = [*operands("nvfp4", 16, 4), "nvfp4", 16, torch.float32]
    args[position] = value
    with pytest.raises((TypeError, ValueError), match=message):
        _ops.round_blocks(*args)
