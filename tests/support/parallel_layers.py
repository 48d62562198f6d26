"""Compares split layers with whole ones, under torchrun: see test_layers.py."""

import sys

import torch
import torch.distributed as dist
from torch import nn

import aiter_go
from aiter_go import ColumnParallelLinear, QuantizedLinear, RowParallelLinear


def compare(split, whole, x, tolerance):
    def run(model):
        leaf = x.clone().requires_grad_()
        y = model(leaf)
        return y, *torch.autograd.grad(y.square().sum(), leaf)

    for got, want in zip(run(split), run(whole), strict=True):
        assert got.shape == want.shape and (got - want).norm() < tolerance * want.norm()


def check(format, activations, inner):
    model, x = nn.Sequential(nn.Linear(256, inner), nn.SiLU(), nn.Linear(inner, 64)), torch.randn(2, 3, 256)
    calibrate = (lambda model: model(x)) if format == "nvfp4" and activations else None
    up, act, down = aiter_go.quantize_model(model, format, activations=activations, calibrate=calibrate, verbose=False)
    tolerance = 2e-3 if format == "awq" else 1e-5  # AWQ multiplies in fp16
    column, row = ColumnParallelLinear(up), RowParallelLinear(down)
    assert column.part == row.part and 0 < len(row.part) < inner and row.part.start % 32 == 0
    compare(nn.Sequential(column, act, row), model, x, tolerance)
    compare(ColumnParallelLinear(up, gather_output=True), up, x, tolerance)
    compare(RowParallelLinear(up, split_input=True), up, x, tolerance)
    assert torch.equal(nn.parallel.DistributedDataParallel(model)(x), model(x))


assert not {"transformers", "safetensors", "huggingface_hub"} & sys.modules.keys()
dist.init_process_group("gloo")
torch.manual_seed(0)
for scheme in [("mxfp4", False), ("mxfp4", True), ("nvfp4", False), ("nvfp4", True), ("awq", False)]:
    for inner in (512, 300):
        check(*scheme, inner)
try:
    RowParallelLinear(QuantizedLinear(32, 64))
except ValueError as error:
    assert "a block of 32 for each of 2 ranks" in str(error)
    print("equal")
dist.destroy_process_group()
