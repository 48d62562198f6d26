"""The argument `precision` of the weight-only products, of experts and of layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import aiter_go
import products
import reference as ref

weight_only = products.each(lambda product: product.activations == "dense")


@weight_only
def test_a_precision_for_the_other_device_changes_no_bit(device, product):
    arguments, _, _ = product.random(5, 64, 256, device)
    other = "fp8" if device == "cpu" else "int8"
    ref.assert_same(product.function(*arguments, precision=other), product.function(*arguments))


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
