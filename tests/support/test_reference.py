"""The suite's own checks fail when they should."""

import pytest
import torch

import reference as ref


@pytest.mark.parametrize("wrong", [1.02, torch.nan, torch.inf])
def test_the_bound_rejects_one_wrong_element(wrong):
    x64, w64 = torch.rand(4, 64).double(), torch.rand(8, 64).double()
    y = (x64 @ w64.T).bfloat16()
    ref.assert_product(y, x64, w64)
    y[3, 7] *= wrong
    with pytest.raises(AssertionError, match=r"1 of \[4, 8\] elements miss the bound; first at \(3, 7\)"):
        ref.assert_product(y, x64, w64)


def test_the_bound_rejects_a_hidden_nan():
    with pytest.raises(AssertionError, match="miss the bound"):
        ref.assert_product(torch.zeros(1, 1), torch.full((1, 2), torch.nan).double(), torch.zeros(1, 2).double())


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_guards_notice_a_stray_write(layout):
    guarded = ref.Guarded(torch.ones(3, 4), layout)
    guarded.tensor.zero_()
    guarded.assert_intact()
    guarded.tensor.as_strided((1,), (1,), guarded.tensor.storage_offset() - 1).zero_()
    with pytest.raises(AssertionError, match="differ"):
        guarded.assert_intact()
