"""vLLM's linear layers and output layer."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from aiter_go import _ops
from aiter_go._formats import KernelLayout, Packed
from aiter_go._formats.rows import Part, can_follow, gather
from aiter_go._integrations.vllm import stand_ins
from aiter_go._integrations.vllm.kernels import Demands
from aiter_go._integrations.vllm.sources import Source
from aiter_go._messages import some
from aiter_go._plans import dense_layer


class Product(nn.Module):
    """Adjacent rows of a layer that one call multiplies: all of them, unless its parts differ in their scheme."""

    def __init__(self, packed: Packed, n: int, k: int, dtype: torch.dtype, precision: str) -> None:
        super().__init__()
        self.layout = KernelLayout(packed.scheme, n, k, precision=precision)
        self.function: str | None = None  # of the gate
        held = self.layout.arrange(packed, dtype)
        if held["scales"].is_floating_point() and dtype is torch.float16:
            held["scales"] = held["scales"].half()  # or each call would
        for role, tensor in held.items():
            self.register_buffer(role, tensor, persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.function is None:
            return self.layout.product(x, self._buffers, bias)
        return self.layout.gated_product(x, self._buffers, bias, self.function)

    def describe(self, dtype: torch.dtype, bias: bool) -> dict[str, Any]:
        layout, held = self.layout, dict(self.named_buffers())
        return dense_layer(
            layout.n,
            layout.k,
            format=layout.scheme.format,
            activations="float",
            dtype=dtype,
            shuffled=bool(layout.flags & _ops.W_SHUFFLED),
            group_size=layout.block,
            precision=layout.precision,
            bias=bias,
            activation=self.function,
            row_global_scales="global_scale" in held and held["global_scale"].dim() > 0,
            scale_dtype=torch.float16 if held["scales"].dtype is torch.float16 else None,
        )


class AiterGoLinearMethod(LinearMethodBase):
    """While vLLM loads, the layer's `weight` is a column of row ids: see `stand_ins`."""

    def __init__(self, prefix: str, names: list[str], known: stand_ins.StandIns, demands: Demands) -> None:
        self.prefix, self.names, self.known, self.demands = prefix, names, known, demands
        self.gate: tuple[str, Callable[[], None]] | None = None  # a function to apply, and how to say that it is

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Callable[..., Any],
        **_: Any,
    ) -> None:
        start = layer.tp_rank * input_size_per_partition if input_size_per_partition < input_size else 0
        self.k, self.columns, self.dtype = input_size, range(start, start + input_size_per_partition), params_dtype
        for name in self.names:
            self.known.source(name).check_cut(self.columns)

        def load(parameter: Tensor, stand_in: Tensor, *args: Any, **kwargs: Any) -> Any:
            if stand_in.dtype != stand_ins.DTYPE or stand_in.dim() != 2:
                raise ValueError(f"vLLM's model computes {self.prefix} from floats, so it cannot be packed")
            return weight_loader(parameter, stand_ins.column(stand_in), *args, **kwargs)

        ids = torch.full((sum(output_partition_sizes), 1), stand_ins.MISSING, dtype=stand_ins.DTYPE)
        layer.weight = nn.Parameter(ids, requires_grad=False)
        vars(layer.weight).update(output_dim=0, weight_loader=load)

    def process_weights_after_loading(self, layer: Any) -> None:
        ids, device = layer.weight.data[:, 0].cpu(), layer.weight.device
        if (ids == stand_ins.MISSING).any():
            raise ValueError(f"vLLM's model did not fill {self.prefix} from {some(self.names)}")
        runs = list(self.known.runs(ids)) or [(self.known.source(self.names[0]), ids.long() - 1)]
        parts = [(self._read(source, device), rows.to(device)) for source, rows in runs]
        layer.products = nn.ModuleList()
        for group in _joinable(parts):
            n = sum(len(rows) for _, rows in group)
            layer.products.append(Product(gather(group), n, len(self.columns), self.dtype, self.demands.precision))
        first = layer.products[0]
        if self.gate and len(layer.products) == 1 and first.layout.n == len(ids):
            first.function, accept = self.gate
            accept()
        # vLLM looks here for a layer's device and dtype.
        layer.weight = nn.Parameter(torch.empty(0, dtype=self.dtype, device=device), requires_grad=False)
        biases = {False, getattr(layer, "bias", None) is not None}  # vLLM adds some biases itself
        for product, bias in itertools.product(layer.products, biases):
            self.demands.compile(product.describe(self.dtype, bias), device)

    def _read(self, source: Source, device: torch.device) -> Packed:
        if source.k != self.k:
            raise ValueError(
                f"{source.name} has {source.k} inputs in the checkpoint, expected {self.k} from its config"
            )
        return source.cut(source.read(device), range(source.n), self.columns)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.products) == 1:
            return layer.products[0](x, bias)
        widths = [product.layout.out_features for product in layer.products]
        biases = itertools.repeat(None) if bias is None else bias.split(widths)
        return torch.cat([product(x, part) for product, part in zip(layer.products, biases, strict=False)], -1)


def _joinable(parts: list[Part]) -> list[list[Part]]:
    groups: list[list[Part]] = []
    for part in parts:
        if groups and can_follow(part, groups[-1][-1]):
            groups[-1].append(part)
        else:
            groups.append([part])
    return groups
