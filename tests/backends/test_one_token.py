"""One row of activations. On Hopper the scales then multiply the sums of blocks, unless the activations are extreme."""

import math

import pytest
import torch

import aiter_go
import reference as ref

N, K = 96, 2336


@pytest.fixture(params=["mxfp4", "nvfp4"])
def check(request, device):
    """Checks x times random weights, which are 0 where `unused` says. MXFP4's scales lie around 2^exponent."""

    def run(x, exponent=-4, unused=slice(0)):
        if request.param == "mxfp4":
            (q, scale), decode = ref.random_mxfp4(N, K, device, 125 + exponent, 129 + exponent), ref.decode_mxfp4
        else:
            (q, scale), decode = ref.random_nvfp4(N, K, device), ref.decode_nvfp4
        codes = ref.unpack(q)
        codes[:, unused] = 0
        q, x = ref.pack(codes), x[None].to(device)
        ref.assert_product(aiter_go.weight_only_gemm(x, q, scale), x.double(), decode(q, scale))

    return run


def binade(exponent, dtype=torch.bfloat16):
    mantissas = (1 + torch.randint(128, (K,)) / 128) * (2 * torch.randint(2, (K,)) - 1)
    return (mantissas * 2.0**exponent).to(dtype)


@pytest.mark.parametrize("exponent", [-110, -81, -80, -30, 0, 36, 37, 110])
def test_activations_of_every_size(check, exponent):
    check(binade(exponent))
    check(binade(exponent), -exponent)


@pytest.mark.parametrize(
    ("dtype", "small", "large"),
    [(torch.bfloat16, -80, 36), (torch.bfloat16, 0, 20), (torch.bfloat16, -100, 100), (torch.float16, -8, 15)],
)
def test_large_activations_that_meet_zeros_cost_no_precision(check, dtype, small, large):
    x = binade(small, dtype)
    x[5::7] = 2.0**large
    check(x, unused=slice(5, None, 7))


@pytest.mark.parametrize("at", [0, 1111, K - 1])
@pytest.mark.parametrize("value", [2.0**-120, 2.0**100, math.inf, math.nan])
def test_one_extreme_activation_among_zeros(check, at, value):
    x = torch.zeros(K, dtype=torch.bfloat16)
    x[at] = value
    check(x, 0 if value > 1 else -2)
