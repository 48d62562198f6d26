"""vLLM's layers of routed experts. vLLM routes, and sums over the ranks."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from aiter_go._experts import Activation, ExpertWeights, fused_experts
from aiter_go._formats import Packed
from aiter_go._formats.base import INPUT_STEPS, TILE
from aiter_go._formats.stack import StackLayout
from aiter_go._integrations.vllm import NAME
from aiter_go._integrations.vllm.kernels import Demands
from aiter_go._integrations.vllm.sources import Source
from aiter_go._nn.float_experts import FUSED, PROJECTIONS, UNGATED
from aiter_go._plans import experts_layer

Experts = dict[int, dict[str, Source]]

_FUNCTIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "clamped_swiglu",
    "swigluoai_uninterleave": "clamped_swiglu",
}


def can_fuse(experts: Experts) -> bool:
    """Whether all have the same layers, which need no padding and no step before the product."""
    kinds = [
        {leaf: (each.scheme, each.n, each.k, each.bias is None) for leaf, each in layers.items()}
        for layers in experts.values()
    ]
    first = list(next(iter(experts.values())).values())
    return (
        all(kind == kinds[0] for kind in kinds)
        and any(set(projections) == kinds[0].keys() for projections in PROJECTIONS)
        and len({each.scheme.format for each in first}) == 1
        and all(each.k % math.lcm(TILE, each.scheme.block) == 0 for each in first)
        and not any(each.read(torch.device("cpu")).tensors.keys() & INPUT_STEPS for each in first)
    )


class Stack(nn.Module):
    """One of the two products of this rank's experts."""

    def __init__(self, layout: StackLayout, like: Packed, has_bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout = layout
        # The kernels take fp16 scales under any activations, and bf16 ones only under bf16.
        for role, tensor in layout.empty(like, dtype if dtype is torch.float16 else None).items():
            self.register_buffer(role, tensor, persistent=False)
        bias = like.tensors["codes"].new_zeros(layout.count, layout.parts * layout.n, dtype=dtype) if has_bias else None
        self.register_buffer("bias", bias, persistent=False)

    def weights(self) -> ExpertWeights:
        return self.layout.weights(self._buffers, self._buffers["bias"])


class AiterGoMoEMethod(FusedMoEMethodBase):
    """It registers no parameters. Each rank reads its experts, or its part of each, when vLLM has loaded the rest."""

    def __init__(self, moe: Any, name: str, experts: Experts, demands: Demands) -> None:
        super().__init__(moe)
        self.name, self.experts, self.demands = name, experts, demands
        self.projections = next(each for each in PROJECTIONS if set(each) == next(iter(experts.values())).keys())

    def create_weights(self, layer: Any, *_: Any, params_dtype: torch.dtype, **__: Any) -> None:
        self.dtype, self.device, self.activation = params_dtype, torch.empty(0).device, self._activation(layer)
        if missing := sorted(set(range(layer.global_num_experts)) ^ self.experts.keys()):
            raise ValueError(f"{self.name} has other packed experts than its config says: see number {missing[0]}")
        *ups, down = (self.experts[0][leaf] for leaf in self.projections)
        rows = down.k * (2 if self.projections == FUSED else 1)
        if down.n != self.moe.hidden_dim or any((up.n, up.k) != (rows, down.n) for up in ups):
            shapes = ", ".join(f"[{each.n}, {each.k}]" for each in (*ups, down))
            raise ValueError(f"{self.name} has weights {shapes}, which are no expert of {self.moe.hidden_dim} inputs")

        # The ranks' parts need not be equal, so they can end on blocks.
        step = TILE if down.has_one_group else math.lcm(TILE, down.scheme.block)
        rank, ranks = self.moe.tp_rank, self.moe.tp_size
        if (steps := down.k // step) < ranks:
            raise ValueError(
                f"tensor parallelism over {ranks} ranks cuts a block of {step} of the {down.k} inputs of {down.name}: "
                "use --enable-expert-parallel, or another --tensor-parallel-size"
            )
        self.inner = range(step * (steps * rank // ranks), step * (steps * (rank + 1) // ranks))

    def _activation(self, layer: Any) -> Activation:
        name = layer.activation.value
        if name not in _FUNCTIONS or (name == "relu2_no_mul") != (self.projections == UNGATED):
            raise ValueError(f"{self.name} has the activation {name}, and {NAME} has {', '.join(_FUNCTIONS)}")
        if name == "swigluoai_uninterleave" and layer.swiglu_beta != 1:
            raise ValueError(f"{self.name} has a swiglu_beta of {layer.swiglu_beta}, and {NAME} expected 1")
        pairing = "alternate" if name == "swigluoai" and self.projections == FUSED else "halves"
        return Activation(_FUNCTIONS[name], pairing, layer.swiglu_limit, layer.swiglu_alpha or Activation().alpha)

    def process_weights_after_loading(self, layer: Any) -> None:
        places = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        held = {place: self.experts[expert] for expert, place in enumerate(places) if place >= 0}
        for place, sources in held.items():
            *ups, down = (sources[leaf] for leaf in self.projections)
            up_parts = [part for up in ups for part in self._read(up, self._rows(up), range(up.k))]
            down_parts = self._read(down, [range(down.n)], self.inner)
            if not hasattr(layer, "up"):
                layer.up, layer.down = self._stacks(len(held), up_parts, down_parts)
            for stack, parts in ((layer.up, up_parts), (layer.down, down_parts)):
                stack.layout.store(stack._buffers, place, [packed for packed, _ in parts])
                if stack.bias is not None and (stack is layer.up or self.moe.tp_rank == 0):
                    stack.bias[place] = torch.cat([bias for _, bias in parts])
        described = experts_layer(
            layer.up.weights(),
            layer.down.weights(),
            self.moe.experts_per_token,
            precision=self.demands.precision,
            dtype=self.dtype,
            activation=self.activation,
            weigh_input=layer.apply_router_weight_on_input,
            global_experts=None if layer.expert_map is None else len(layer.expert_map),
        )
        self.demands.compile(described, self.device)

    def _rows(self, up: Source) -> list[range]:
        """Those of this rank, for each of gate and up that the layer holds apart."""
        start, stop = self.inner.start, self.inner.stop
        if self.activation.pairing == "alternate":
            return [range(2 * start, 2 * stop)]
        return [self.inner, range(up.n // 2 + start, up.n // 2 + stop)] if self.projections == FUSED else [self.inner]

    def _read(self, source: Source, parts: list[range], columns: range) -> list[tuple[Packed, Any]]:
        packed = source.read(self.device)
        if packed.tensors.keys() & INPUT_STEPS:
            raise ValueError(f"{source.name} is in act-order or has input scales, unlike the first expert")
        bias = None if source.bias is None else source.bias.mapped
        return [
            (source.cut(packed, rows, columns), None if bias is None else bias[rows.start : rows.stop])
            for rows in parts
        ]

    def _stacks(self, count: int, up: list[tuple[Packed, Any]], down: list[tuple[Packed, Any]]) -> list[Stack]:
        rows = len(self.inner) * (2 if self.activation.pairing == "alternate" else 1)
        pair = StackLayout.pair(up[0][0].scheme, count, self.moe.hidden_dim, rows, len(up), len(self.inner))
        stacks = []
        for layout, (packed, bias) in zip(pair, (up[0], down[0]), strict=True):  # whose group sizes may differ
            own = StackLayout(packed.scheme, count, layout.parts, layout.n, layout.k, layout.shuffled)
            stacks.append(Stack(own, packed, bias is not None, self.dtype))
        return stacks

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Between data-parallel ranks, vLLM then gathers all tokens before `apply` and scatters them after it."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return fused_experts(
            x,
            layer.up.weights(),
            layer.down.weights(),
            topk_ids,
            topk_weights,
            activation=self.activation,
            weigh_input=layer.apply_router_weight_on_input,
            expert_map=layer.expert_map,
            precision=self.demands.precision,
        )
