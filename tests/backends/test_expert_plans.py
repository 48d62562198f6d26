"""Experts and gated products on a GPU with their plans forced: each kind of tiling, in each layout and pairing."""

import itertools

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation, _plans
from stacks import assert_within, random_routing, random_stack

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
    ),
]

TILINGS = [
    "mma resident tile=1x64 warps=2x4 split=2 persm=1",
    "mma resident tile=8x128 warps=4x2 split=1 persm=2",
    "mma prepared tile=16x256 warps=8x1 split=1 persm=1",
    "wgmma prepared tile=16x128 warps=4x1 split=1 persm=2",
    "wgmma resident tile=32x128 warps=8x2 split=1 persm=1",
    "wgmma prepared tile=48x64 warps=4x1 split=1 persm=1",
    "wgmma prepared tile=64x128 warps=4x2 split=2 persm=1",
    "wgmma prepared tile=96x256 warps=8x1 split=1 persm=1",
    "wgmma prepared tile=160x128 warps=8x1 split=1 persm=1",
]
# The first suits tensor maps, and the second has rows of scales that begin in the middle of a word.
HIDDEN = {"whole": 1024, "ragged": 1120}


def cases():
    """Halves, which change the most, meet every tiling in every layout. The other options take turns."""
    for turn, (tiling, layout) in enumerate(itertools.product(TILINGS, stacks.LAYOUTS)):
        size = list(HIDDEN)[turn % 2]
        yield tiling, layout, "halves", size
        if turn % 3 == 0:
            yield tiling, layout, "alternate" if turn % 4 < 2 or layout == "awq" else "runs16", size


@pytest.mark.parametrize(("tiling", "layout", "pairing", "size"), list(cases()))
def test_experts_with_each_kind_of_tiling(tiling, layout, pairing, size):
    hidden, inner, count, activation = HIDDEN[size], 640, 7, Activation("silu", pairing)
    up = random_stack(layout, count, 2 * inner, hidden, "cuda", bias=True, two_globals=True)
    down = random_stack(layout, count, hidden, inner, "cuda", bias=True)
    m = 3 if "tile=1x" in tiling else 900
    x, (ids, weights) = ref.random_floats(m, hidden, device="cuda"), random_routing(m, count, 3, "cuda")
    ids[ids == 2] = -1
    with _plans.forced(tiling):
        y = aiter_go.fused_experts(x, up.weights, down.weights, ids, weights, activation=activation)
        ref.assert_same(aiter_go.fused_experts(x, up.weights, down.weights, ids, weights, activation=activation), y)
        nobody = aiter_go.fused_experts(x, up.weights, down.weights, ids + count + 1, weights, activation=activation)
        h = aiter_go.grouped_gemm(x, up.weights, ids, activation=activation)
    assert_within(h, stacks.grouped(x, up, ids, None, activation), ids)
    assert_within(y, stacks.experts(x, up, down, ids, weights, activation), ids)
    assert not nobody.any()


@pytest.mark.parametrize("layout", ["mxfp4_shuffled", "nvfp4", "awq"])
@pytest.mark.parametrize("tiling", ["wgmma stream-k tile=256x128 warps=8x1 split=1 persm=1", TILINGS[6]])
def test_a_dense_gated_product(tiling, layout):
    stack, x = random_stack(layout, 1, 4928, 1024, "cuda", bias=True), ref.random_floats(1100, 1024, device="cuda")
    q, scale, zeros, global_scale, bias, shuffled = stack.weights
    with _plans.forced(tiling):
        if zeros is None:
            options = {"global_scale": global_scale, "bias": bias[0], "shuffled": shuffled, "activation": "silu"}
            y = aiter_go.weight_only_gemm(x, q[0], scale.flatten(0, -2), **options)
        else:
            y = aiter_go.awq_gemm(x, q[0], scale[0], zeros[0], bias=bias[0], activation="silu")
    ids = torch.zeros(len(x), 1, dtype=torch.int32, device="cuda")
    assert_within(y[:, None], stacks.grouped(x, stack, ids, None, Activation()))


def test_precompiled_experts_leave_nothing_to_compile(monkeypatch, tmp_path):
    up = random_stack("nvfp4", 6, 384, 160, "cuda", two_globals=True, bias=True).weights
    down = random_stack("nvfp4", 6, 160, 192, "cuda").weights
    assert aiter_go.precompile_experts(up, down, 2, max_m=40, activation="gelu") > 2
    monkeypatch.setenv("AITER_GO_DUMP_DIR", str(tmp_path))
    x, (ids, weights) = ref.random_floats(40, 160, device="cuda"), random_routing(40, 6, 2, "cuda")
    for m in range(1, 41):
        aiter_go.fused_experts(x[:m], up, down, ids[:m], weights[:m], activation="gelu")
    assert not list(tmp_path.iterdir())

    aiter_go.fused_experts(x, up, down, ids, weights, activation="gelu_tanh")
    (source,) = tmp_path.glob("gemm-*.cu")
    assert "activation = 3;" in source.read_text()
    assert source.with_suffix(".cubin").exists()
    assert (tmp_path / "include/gemm/gemm.cu").exists()


@pytest.mark.parametrize(
    ("tiling", "layout", "size"),
    [
        ("wgmma prepared tile=256x128 warps=8x1 split=1 persm=1", "mxfp4_shuffled", "whole"),
        ("wgmma prepared tile=128x192 warps=12x1 split=1 persm=1", "mxfp4", "ragged"),
        ("wgmma prepared tile=64x256 warps=8x1 split=1 persm=1", "nvfp4", "whole"),
        ("wgmma prepared tile=224x128 warps=8x1 split=1 persm=1", "awq", "whole"),
    ],
)
def test_last_tiles_of_every_width(tiling, layout, size):
    """Each expert's tokens fill a number of quarters of a tile, or have one more."""
    tokens, hidden, inner = int(tiling.split("=")[1].split("x")[0]), HIDDEN[size], 512
    counts = torch.tensor([quarters * tokens // 4 + more for quarters in range(7) for more in (0, 1)])
    ids = torch.repeat_interleave(counts)[torch.randperm(counts.sum()), None].cuda()
    group = 128 if layout == "awq" else None  # whose second product loads X directly
    up = random_stack(layout, len(counts), 2 * inner, hidden, "cuda", bias=True, group=group)
    down = random_stack(layout, len(counts), hidden, inner, "cuda", group=group)
    x, weights = ref.random_floats(len(ids), hidden, device="cuda"), torch.rand(ids.shape, device="cuda")
    with _plans.forced(tiling):
        y = aiter_go.fused_experts(x, up.weights, down.weights, ids, weights)
    assert_within(y, stacks.experts(x, up, down, ids, weights, Activation()), ids)
