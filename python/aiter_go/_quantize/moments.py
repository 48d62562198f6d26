"""What the methods must know of a layer's inputs."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Group = tuple[str, ...]  # layers that read the same inputs


@dataclass
class Moments:
    """Of rows of K inputs: each channel's largest magnitude, sum and sum of squares, and if asked for, the Hessian."""

    largest: Tensor
    sums: Tensor
    squares: Tensor
    count: int = 0
    _products: Tensor | None = None
    _rows: list[Tensor] = field(default_factory=list)  # not yet in `_products`

    def add(self, rows: Tensor, with_hessian: bool) -> None:
        self.count += len(rows)
        self.largest = torch.maximum(self.largest, rows.abs().amax(0))
        self.sums = self.sums + rows.sum(0, dtype=torch.float32)
        self.squares = self.squares + torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square()
        if with_hessian:
            self._rows.append(rows)
            if sum(map(len, self._rows)) >= rows.shape[1]:  # an expert's few rows are smaller than their products
                self._products, self._rows = self.hessian(), []

    def hessian(self) -> Tensor:
        """The sum of the rows' outer products, in a new tensor."""
        if not self._rows:
            assert self._products is not None
            return self._products.clone()
        x = torch.cat(self._rows) if len(self._rows) > 1 else self._rows[0]
        if x.is_cuda and x.dtype != torch.float32:
            products = torch.mm(x.T, x, out_dtype=torch.float32)
        else:
            x = x.float()
            products = x.T @ x
        return products if self._products is None else products.add_(self._products)

    def __add__(self, other: "Moments") -> "Moments":
        products = self.hessian() + other.hessian() if self._rows or self._products is not None else None
        largest, count = torch.maximum(self.largest, other.largest), self.count + other.count
        return Moments(largest, self.sums + other.sums, self.squares + other.squares, count, products)


class Observer:
    """Gathers the moments of the layers' inputs. Layers that are given one tensor in a row share them."""

    def __init__(self, layers: Mapping[nn.Module, str], with_hessians: bool, device: torch.device | None) -> None:
        self.layers, self.with_hessians, self.device = dict(layers), with_hessians, device
        self.active = True
        self.moments: dict[Group, Moments] = {}
        self.latest: tuple[Tensor, int, list[str], Tensor] | None = None  # an input, its version, readers and rows

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._see, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.active = False
        yield
        self.active = True

    def take(self, names: Collection[str]) -> dict[Group, Moments]:
        """Ends the watch on these layers. Each that has had inputs is in one group."""
        self._flush()
        self.layers = {layer: name for layer, name in self.layers.items() if name not in names}
        seen: dict[str, list[Group]] = {}
        for group in self.moments:
            for name in group:
                if name in names:
                    seen.setdefault(name, []).append(group)
        alike: dict[tuple[Group, ...], list[str]] = {}
        for name, groups in seen.items():
            alike.setdefault(tuple(groups), []).append(name)
        taken = {
            tuple(members): sum((self.moments[group] for group in others), self.moments[first])
            for (first, *others), members in alike.items()
        }
        watched = set(self.layers.values())
        self.moments = {group: moments for group, moments in self.moments.items() if watched.intersection(group)}
        return taken

    def _see(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = first_input(args, kwargs)
        if not self.active or layer not in self.layers or not x.numel():
            return
        version = 0 if x.is_inference() else x._version
        if self.latest is None or self.latest[0] is not x or self.latest[1] != version:
            self._flush()
            # A copy, as the model may write to its own before the next layer is called.
            self.latest = x, version, [], x.detach().reshape(-1, x.shape[-1]).to(self.device or x.device, copy=True)
        self.latest[2].append(self.layers[layer])

    def _flush(self) -> None:
        if self.latest is not None:
            (_, _, names, rows), self.latest = self.latest, None
            zeros = rows.new_zeros(rows.shape[1], dtype=torch.float32)
            with torch.autocast(rows.device.type, enabled=False):
                self.moments.setdefault(tuple(names), Moments(zeros, zeros, zeros)).add(rows, self.with_hessians)


def first_input(args: Any, kwargs: Any) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))
