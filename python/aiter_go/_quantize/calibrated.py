"""The methods that look at a layer's inputs: "search" and "gptq". They take the model block by block."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from aiter_go._formats import Packed
from aiter_go._messages import progress
from aiter_go._nn.linear import float_weight
from aiter_go._quantize import convert, nearest, samples
from aiter_go._quantize.calibrate import fix_input_scales
from aiter_go._quantize.folds import find_folds
from aiter_go._quantize.lockstep import Lockstep, find_blocks
from aiter_go._quantize.moments import Observer
from aiter_go._quantize.placement import Call, substituted
from aiter_go._quantize.plan import Plan
from aiter_go._quantize.solver import Results, Solver

METHODS = ("nearest", "search", "gptq")


@dataclass(frozen=True)
class Calibration:
    """How to round. `device` does the work; if it is None, each block stays where it is."""

    method: str = "nearest"
    data: Any = None
    device: torch.device | None = None
    tokenizer: Callable[[Any], Any] | None = None  # of the model, if `data` holds text

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}, expected 'nearest', 'search' or 'gptq'")

    def check(self, plan: Plan) -> None:
        if self.method == "nearest" and self.data is not None and not plan.scheme.needs_input_scale:
            raise ValueError("data was given, which method 'nearest' has no use for: expected 'search' or 'gptq'")

    def apply(self, model: nn.Module, plan: Plan, verbose: bool) -> list[str]:
        """Replaces the plan's layers, and returns lines for the summary."""
        self.check(plan)
        notes: list[str] = []
        batches = None if self.data is None else samples.batches(model, self.data, self.tokenizer)
        if self.method != "nearest":
            convert.apply(model, plan, False, partial(self._quantize, batches, notes, verbose))
            return notes
        convert.apply(model, plan, verbose)
        if batches is not None:
            with _evaluating(model):
                fix_input_scales(model, lambda model: all(model(*b.args, **b.kwargs) is not None for b in batches))
        return notes

    def _quantize(
        self, batches: list[Call] | None, notes: list[str], verbose: bool, model: nn.Module, plan: Plan
    ) -> Iterator[tuple[str, Packed]]:
        """Changes nothing before all layers are done, so that a failure leaves the model as it was."""
        if not plan.layers:
            return
        nearest.measure(plan.layers, lambda name: float_weight(model.get_submodule(name)))  # refuses NaN at once
        source = "the model's own text" if batches is None else "the data"
        with torch.no_grad(), _evaluating(model):
            batches = batches or samples.own_text(model, plan, self.device, verbose)
            results, inputs = self._solve(model, plan, batches, verbose)
        folds = f", with {results.folds} sets of channel scales folded" if results.folds else ""
        notes.append(f"Method {self.method!r} saw up to {inputs:,} inputs a layer, from {source}{folds}")
        for what, names in results.fallbacks.items():
            notes.append(f"These layers {what}: {', '.join(names)}")
            if not verbose:
                warnings.warn(notes[-1], stacklevel=2)
        for (module, name), values in results.folded.items():
            getattr(module, name).data = values
        for name in plan.layers:
            yield name, results.layers.pop(name)

    def _solve(self, model: nn.Module, plan: Plan, batches: list[Call], verbose: bool) -> tuple[Results, int]:
        waiting = {model.get_submodule(name): name for name in plan.layers}
        blocks, shared = find_blocks(model, waiting), _shared(model)
        observer, results, counts = Observer(waiting, self.method == "gptq", self.device), Results(), [0]

        def take(part: nn.Module) -> dict[nn.Module, str]:
            return {layer: waiting.pop(layer) for layer in part.modules() if layer in waiting}

        def solve(layers: dict[nn.Module, str], folds: Any) -> None:
            named = {name: layer for layer, name in layers.items()}
            moments = observer.take(named)
            counts.extend(seen.count for seen in moments.values())
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                Solver(named, plan.scheme, self.method, self.device, results).solve(moments, folds)

        folding = self.method == "gptq" and plan.scheme.spec.scale_powers
        head = getattr(model, "get_output_embeddings", lambda: None)()
        with observer.attached(), Lockstep(model, batches, blocks, self.device, head) as runs:
            for block in progress(iter(runs.next_block, None), "Quantizing", verbose, len(blocks), "block"):
                layers = take(block)
                with runs.opened(block) as call, observer.paused():
                    folds = find_folds(block, call, layers, shared) if folding else {}
                solve(layers, folds)
        solve(take(model), {})
        return results, max(counts)


NEAREST = Calibration()


def _shared(model: nn.Module) -> set[nn.Module]:
    """Modules with a parameter that has more than one name."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {module for module in model.modules() if any(uses[x] > 1 for x in module.parameters(recurse=False))}


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and without the cache that a transformers model would fill for every batch and block."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(substituted({(module, "training"): False for module in model.modules()}))
        for module in model.modules():
            config: Any = vars(module).get("config")
            if getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False
        yield
