"""precompile's arguments. test_plans.py checks what it compiles."""

import pytest
import torch

import aiter_go


def test_there_is_nothing_to_compile_on_the_cpu():
    assert aiter_go.precompile(64, 256, device="cpu") == 0


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"n": 0}, ValueError, "n"),
        ({"n": 24}, ValueError, "n"),
        ({"k": 48}, ValueError, "k"),
        ({"k": 2.5}, TypeError, "k"),
        ({"k": 192, "format": "awq"}, ValueError, "k"),
        ({"max_m": -1}, ValueError, "max_m"),
        ({"format": "int4"}, ValueError, "format"),
        ({"format": "awq", "activations": "packed"}, ValueError, "activations"),
        ({"format": "awq", "dtype": torch.float32}, ValueError, "dtype"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"precision": "fast"}, ValueError, "precision"),
        ({"device": "meta"}, ValueError, "the type of device"),
    ],
)
def test_a_bad_argument_is_named(options, error, name):
    with pytest.raises(error, match=f"^{name} is "):
        aiter_go.precompile(**{"n": 64, "k": 256, "device": "cpu", **options})
