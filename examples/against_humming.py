"""Times MXFP4 weights in aiter_go and in Humming beside cuBLAS bf16, by the benchmark's method.

Needs a GPU and `pip install humming-kernels`. Arguments such as 16,4096,14336 replace the benchmark's three sets.
"""

import copy
import json
import statistics
import sys
from functools import partial

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from aiter_go._bench import sets, timing
from aiter_go._bench.operations import Operation
from aiter_go._bench.products import Layer

MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}


def humming_calls(x: torch.Tensor, weight: torch.Tensor, copies: int) -> list[timing.Call]:
    """With Humming's default tuning for this M, named so that it compiles no other."""
    layer = HummingLayer(*weight.shape, dict(MXFP4), pad_n_to_multiple=128, torch_dtype=x.dtype).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    tuning = json.dumps(get_heuristics_config(layer.humming_config, len(x)))
    unquantized = (x @ weight.T).float()
    if (layer(x, tuning_config=tuning) - unquantized).norm() > 0.2 * unquantized.norm():
        sys.exit("Humming's result is further from the unquantized one than MXFP4 explains")
    return [partial(copy.deepcopy(layer), x, tuning_config=tuning) for _ in range(copies)]


def microseconds(m: int, n: int, k: int) -> list[float]:
    """Of cuBLAS, Humming, our weight-only product, and our product that also quantizes the activations."""
    layer = Layer("mxfp4", n, k, torch.device("cuda"), "bf16")
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    grouped = [(q.view(n // 16, -1), scale.view(len(scale) // 32, -1)) for q, scale in layer.copies]
    cublas = [partial(torch.mm, x, w) for w in layer.dense_copies["bf16"]]
    sides = [cublas, humming_calls(x, layer.dense, len(grouped)), layer.operation.bind(x, layer.copies)]
    return [side.microseconds for side in timing.compare([*sides, Operation.named("fused").bind(x, grouped)], x.device)]


given = {"given": [sets.parse_integers(word) for word in sys.argv[1:]]}
standard = {"contest": sets.CONTEST, "decode": sets.DECODE, "prefill": sets.PREFILL}
print(f"{torch.cuda.get_device_name():22} {'cuBLAS':>9} {'Humming':>9} {'mxfp4':>9} {'fused':>9}")
for name, shapes in (given if sys.argv[1:] else standard).items():
    rows = [microseconds(*shape) for shape in shapes]
    for shape, row in zip(shapes, rows, strict=True):
        print(f"{shape!s:22}", *(f"{time:9.2f}" for time in row))
    means = [statistics.geometric_mean(row[0] / row[side] for row in rows) for side in range(4)]
    print(f"{name + ', speed-up':22}", *(f"{mean:8.2f}x" for mean in means))
