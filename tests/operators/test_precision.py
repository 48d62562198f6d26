"""The argument `precision` of the weight-only products, of experts and of layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import aiter_go
import products
import reference as ref
import stacks

weight_only = products.each(lambda product: product.activations == "dense")


@weight_only
def test_a_precision_for_the_other_device_changes_no_bit(device, product):
    arguments, _, _ = product.random(5, 64, 256, device)
    other = "fp8" if device == "cpu" else "int8"
    ref.assert_same(product.function(*arguments, precision=other), product.function(*arguments))


def assert_rounded(got, exact):
    """255 levels in each block of normal values are off by about 0.5% of their size."""
    assert 0.002 < (got.double() - exact).norm() / exact.norm() < 0.02


@weight_only
@pytest.mark.parametrize("m", [1, 3, 20])
def test_int8_rounds_the_activations(product, m):
    arguments, x64, w64 = product.random(m, 256, 512, "cpu", torch.float16)
    assert_rounded(product.function(*arguments, precision="int8"), x64 @ w64.T)


@pytest.mark.parametrize("layout", stacks.LAYOUTS)
def test_int8_reaches_experts(layout):
    up, down = (stacks.random_stack(layout, 4, *shape, "cpu", torch.float16) for shape in ((192, 128), (128, 96)))
    x, routing = torch.randn(3, 128).half(), stacks.random_routing(3, 4, 2, "cpu")
    exact, _ = stacks.experts(x, up, down, *routing, aiter_go.Activation())
    assert_rounded(aiter_go.fused_experts(x, up.weights, down.weights, *routing, precision="int8"), exact)


@weight_only
def test_an_unknown_precision_is_refused(product):
    arguments, _, _ = product.random(1, 16, 32, "cpu")
    with pytest.raises(ValueError, match=r'precision is "int4", expected "exact", "fp8" or "int8"'):
        product.function(*arguments, precision="int4")


def test_layers_keep_their_precision_but_state_dicts_do_not():
    model = nn.Sequential(nn.Linear(128, 64, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="without packed layers"):
        aiter_go.set_precision(model, "int8")
    aiter_go.quantize_model(model, "mxfp4")
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="precision is 'int4'"):
        aiter_go.set_precision(model, "int4")
    assert aiter_go.set_precision(model, "int8") is model
    assert model.state_dict().keys() == state.keys()
    model.load_state_dict(state)
    for same in (model.half(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same[0].precision == "int8" and "precision=int8" in repr(same)
