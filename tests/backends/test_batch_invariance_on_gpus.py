"""In the batch-invariant mode a GPU gives a row the same bits in every batch, though its plans differ."""

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation, _plans
from products import BY_NAME

pytestmark = pytest.mark.cuda

SIZES = (1, 2, 9, 40, 130, 700)


def heavy_tailed(rows, k, dtype=torch.bfloat16):
    normal = torch.randn(2, rows, k, device="cuda")
    return (normal[0] * normal[1].exp()).to(dtype)


def differing(function, count):
    """The batches whose rows differ from those in the whole one. Each begins at another row."""
    whole = function(slice(count))
    return [m for m in SIZES if not torch.equal(function(slice(m, 2 * m)), whole[m : 2 * m])]


@pytest.mark.parametrize(("n", "k"), [(1024, 14336), (4096, 4096), (14336, 2080)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a16wfp4", torch.bfloat16), ("mxfp4_shuffled", torch.float16), ("nvfp4", torch.bfloat16), ("awq", torch.float16)],
)
def test_dense_products(name, dtype, n, k):
    product = BY_NAME[name]
    (x, *weights), x64, w64 = product.operands(heavy_tailed(2100, k, dtype), heavy_tailed(n, k, dtype) / 64)
    with aiter_go.batch_invariant():
        assert not differing(lambda rows: product.function(x[rows], *weights), len(x))
        assert not differing(lambda rows: product.function(x[rows], *weights, precision="fp8"), len(x))
        ref.assert_product(product.function(x, *weights), x64, w64)


def test_the_mode_ends_with_its_block():
    product = BY_NAME["mxfp4"]
    (x, *weights), _, _ = product.operands(heavy_tailed(2100, 14336), heavy_tailed(1024, 14336))
    plan = _plans.describe(2100, 1024, 14336)
    with aiter_go.batch_invariant():
        assert _plans.describe(2100, 1024, 14336) != plan
    assert differing(lambda rows: product.function(x[rows], *weights), len(x))


@pytest.mark.parametrize("layout", ["mxfp4_shuffled", "nvfp4", "awq"])
@pytest.mark.parametrize(("hidden", "inner"), [(7168, 256), (1120, 4096)])
def test_experts(layout, hidden, inner):
    up = stacks.random_stack(layout, 8, 2 * inner, hidden, "cuda", bias=True, two_globals=True)
    down = stacks.random_stack(layout, 8, hidden, inner, "cuda")
    x, (ids, weights) = heavy_tailed(1500, hidden), stacks.random_routing(1500, 8, 3, "cuda")

    def run(rows):
        return aiter_go.fused_experts(x[rows], up.weights, down.weights, ids[rows], weights[rows])

    with aiter_go.batch_invariant():
        assert not differing(run, len(x))
        stacks.assert_within(run(slice(None)), stacks.experts(x, up, down, ids, weights, Activation()))
