"""Times a layer of experts in aiter_go beside vLLM's Marlin layer, Humming's grouped products and torch's.

Needs a GPU. A peer that cannot be imported (`vllm` 0.26, `humming-kernels`) is left out. Marlin and aiter_go run the
whole layer; Humming and torch only its two products, on sorted rows. The peers' weights are MXFP4, or bf16 for torch.
"""

import argparse
import importlib.util
import json
import statistics
from functools import partial

import torch
from torch import Tensor

from aiter_go._bench import experts, sets, timing
from aiter_go._bench.formats import random_bytes
from aiter_go._bench.mixtures import Mixture, Routing, Sizes

GPU = torch.device("cuda")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Marlin:
    """Its layout only permutes codes and scales, so random bytes are valid weights. It needs padding, as in vLLM."""

    def __init__(self, sizes: Sizes) -> None:
        from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

        self.hidden, inner = round_up(sizes.hidden, 256), round_up(sizes.inner, 128)
        shapes = (2 * inner, self.hidden), (self.hidden, inner)
        codes = [random_bytes(sizes.experts, k // 16, 8 * n, device=GPU).view(torch.int32) for n, k in shapes]
        scales = [random_bytes(sizes.experts, k // 32, n, device=GPU, low=118, high=122) for n, k in shapes]
        self.copies = timing.rotation([*codes, *(scale.view(torch.float8_e8m0fnu) for scale in scales)])
        self.workspace = marlin_make_workspace_new(torch.device("cuda", torch.cuda.current_device()), 4)

    def calls(self, routings: list[Routing]) -> list[timing.Call]:
        from vllm import _custom_ops
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.scalar_type import scalar_types

        def engines_sum(slots: Tensor, out: Tensor, *_: object) -> Tensor:
            _custom_ops.moe_sum(slots, out)
            return out

        x = torch.randn(len(routings[0].ids), self.hidden, dtype=torch.bfloat16, device=GPU)
        layer = partial(fused_marlin_moe, moe_sum=engines_sum, workspace=self.workspace)
        return [
            partial(layer, x, up, down, None, None, *scales, weights, ids, scalar_types.float4_e2m1f.id)
            for ids, weights in routings
            for up, down, *scales in self.copies
        ]


class Humming:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        shapes = (2 * sizes.inner, sizes.hidden), (sizes.hidden, sizes.inner)
        self.copies = [[self.random_layer(n, k) for n, k in shapes] for _ in range(2)]

    def random_layer(self, n: int, k: int) -> torch.nn.Module:
        from humming.layer import HummingLayer

        mxfp4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
        padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        with GPU:
            layer = HummingLayer(n, k, mxfp4, **padding, num_experts=self.sizes.experts, torch_dtype=torch.bfloat16)
        layer.weight.data.view(torch.uint8).random_()
        layer.weight_scale.data.view(torch.uint8).random_(118, 122)
        layer.transform()
        return layer

    def calls(self, routings: list[Routing]) -> list[timing.Call]:
        """With Humming's default tuning for this many rows, named so that it compiles no other."""
        from humming.tune import get_heuristics_config

        slots, kind = routings[0].ids.numel(), "grouped_contiguous"

        def product(layer: torch.nn.Module, routing: Routing) -> timing.Call:
            return partial(
                layer,
                torch.randn(slots, layer.shape_k, dtype=torch.bfloat16, device=GPU),
                expert_layout=torch.nn.functional.pad(experts.offsets(routing, self.sizes.experts), (1, 0)),
                compute_config=json.dumps({"gemm_type": kind}),
                tuning_config=json.dumps(get_heuristics_config(layer.humming_config, slots, gemm_type=kind)),
            )

        pairs = [[product(layer, routing) for layer in copy] for routing in routings for copy in self.copies]
        return [partial(experts.one_after_another, pair) for pair in pairs]


def time_row(ours: dict[str, Mixture], peers: dict[str, Marlin | Humming], kind: str, tokens: int) -> dict[str, float]:
    """Microseconds by name. All sides get the same routings."""
    first = next(iter(ours.values()))
    x = torch.randn(tokens, first.sizes.hidden, dtype=torch.bfloat16, device=GPU)
    routings = first.routings(kind, tokens)
    sides = {name: mixture.calls(x, routings) for name, mixture in ours.items()}
    sides["torch"] = experts.grouped_mm_calls(first, routings)
    sides |= {name: peer.calls(routings) for name, peer in peers.items()}
    timings = dict(zip(sides, experts.time_layer(list(sides.values()), tokens, first), strict=True))
    for name, mixture in ours.items():
        if not mixture.judge(x, *timings[name].result).correct:
            raise SystemExit(f"{name} gave a wrong result for {tokens} tokens of {mixture.sizes}")
    for name in peers:
        if not (timings[name].result.isfinite().all() and timings[name].result.any()):
            raise SystemExit(f"{name} gave zeros or no numbers for {tokens} tokens of {first.sizes}")
    return {name: side.microseconds for name, side in timings.items()}


def print_speedups(rows: list[tuple[int, dict[str, float]]], ops: list[str]) -> None:
    parts = {"M <= 128": [row for m, row in rows if m <= 128], "M > 128": [row for m, row in rows if m > 128]}
    for title, part in parts.items():
        for op in ops if part else ():
            ratios = {peer: [row[peer] / row[op] for row in part] for peer in part[0] if peer not in ops}
            means = (f"{peer} {statistics.geometric_mean(r):.2f}x (lowest {min(r):.2f}x)" for peer, r in ratios.items())
            print(f"{title}: {op} against {', '.join(means)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(parser.add_argument, nargs="+")
    add("--mixture", choices=sets.MIXTURES, default=list(sets.MIXTURES))
    add("--m", type=int, default=sets.MIXTURES_M)
    add("--op", default=["mxfp4", "nvfp4", "awq"])
    add("--routing", choices=["uniform", "skewed"], default=["uniform", "skewed"])
    add("--peer", choices=["marlin", "humming"], default=["marlin", "humming"])
    args = parser.parse_args()
    known = {"marlin": ("vllm", Marlin), "humming": ("humming", Humming)}
    kinds = {name: known[name][1] for name in args.peer if importlib.util.find_spec(known[name][0])}

    print(f"{torch.cuda.get_device_name():30}", *(f"{name:>9}" for name in [*args.op, "torch", *kinds]))
    rows = []
    for name in args.mixture:
        ours = {op: Mixture(op, sets.MIXTURES[name], GPU, "bf16") for op in args.op}
        peers = {peer: kind(sets.MIXTURES[name]) for peer, kind in kinds.items()}
        for routing in args.routing:
            for tokens in args.m:
                row = time_row(ours, peers, routing, tokens)
                print(f"{name:10} {routing:10} {tokens:8}", *(f"{us:9.1f}" for us in row.values()), flush=True)
                rows.append((tokens, row))
    print_speedups(rows, args.op)


if __name__ == "__main__":
    main()
