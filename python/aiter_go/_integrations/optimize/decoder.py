"""Runs a model's twins: the prompt eagerly, and each later token as one CUDA graph."""

import copy
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from aiter_go import _invariance
from aiter_go._integrations.optimize import Unsupported, attention, cache, cpu_kernels, fused, residual, twin

SHORTEST = 256  # tokens of a cache; attention reads all of it, so it grows only as the text does
HEADROOM = 64  # new tokens that the first cache of a call has room for
MAX_GRAPHS = 32


@contextmanager
def _no_collection() -> Iterator[None]:
    """To free an old graph, such as a deleted model's, would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_length(tokens: int) -> int:
    """A power of two up to 2048, and from there on at most a quarter more than `tokens`."""
    power = max(SHORTEST, 1 << (tokens - 1).bit_length())
    return power if power <= 2048 else -(-tokens // (power // 8)) * (power // 8)


def fused_kernels(device: torch.device, say: Callable[[str], None]) -> Any:
    """The device's module of kernels, if any. A GPU's needs Triton, which comes with torch, and a C compiler."""
    if device.type != "cuda":
        return cpu_kernels if device.type == "cpu" else None
    try:
        from aiter_go._integrations.optimize import kernels

        kernels.triton.runtime.driver.active.get_current_target()
    except Exception as error:
        say(f"norms and rotations are not fused, as Triton does not work here ({type(error).__name__}: {error})")
        return None
    return kernels


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # cuBLAS keeps a workspace for each stream that it ever sees


class Step:
    """Reads `tokens` at `positions`, adds them to the cache, and gives the next logits."""

    def __init__(
        self, model: Any, static: cache.StaticCache, length: int, axes: torch.Size, cache_name: str, constants: Any
    ) -> None:
        batch, device = len(static.views[0]), static.position.device
        self.model, self.cache, self.length = model, static, length
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self.positions = self.tokens.new_zeros(*axes, batch, 1)
        self.unpadded = torch.ones(batch, length, dtype=torch.bool, device=device)
        inputs = {"input_ids": self.tokens, "position_ids": self.positions, "attention_mask": self.unpadded}
        self.inputs = {**inputs, cache_name: static, "return_dict": True, **constants}
        self.graph: torch.cuda.CUDAGraph | None = None

    def _forward(self) -> Tensor:
        logits = self.model(**self.inputs).logits[:, -1]
        self.positions += 1
        self.cache.position += 1
        return logits

    def rehearse(self) -> bool:
        """Runs it once, which compiles its kernels. Says whether it waited for the device, as a graph cannot."""
        if not self.tokens.is_cuda:
            self._forward()
            return False
        with self._aside(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._forward()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(each.message) for each in caught)

    def capture(self, pool: Any) -> None:
        graph = torch.cuda.CUDAGraph()
        with self._aside(), _no_collection():  # `torch.cuda.graph` would also empty the allocator's cache
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.logits = self._forward()
            finally:
                graph.capture_end()
        self.graph = graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        current, stream = torch.cuda.current_stream(), _capture_stream(self.tokens.device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def __call__(self, tokens: Tensor) -> Tensor:
        """The result lasts until the next step of this model."""
        self.tokens.copy_(tokens[:, None])
        if self.graph is None:
            return self._forward()
        self.graph.replay()
        return self.logits


@contextmanager
def lasting() -> Iterator[None]:
    """Tensors made in a caller's inference mode could not be written to in later calls, or trained."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Decoder:
    """All that is kept between calls of `generate`. It holds the model's modules, but not the model."""

    def __init__(self, model: Any, say: Callable[[str], None]) -> None:
        self.device, self.dtype, self.say = model.device, model.dtype, say
        self.kernels = fused_kernels(self.device, say)
        with lasting():
            twins = twin.Twins(model, self.kernels)
        self.signature = twin.signature(model)
        self.first_calls = list(twins.first_calls.values())
        self.reader = twins.make(model)  # of prompts, with the model's own attention and a dynamic cache
        self.stepper = twins.make(model, configs={})
        for config in {id(each): each for each in _configs(self.stepper)}.values():
            config.attention_before = config._attn_implementation
            config._attn_implementation_internal = attention.NAME
        self.deferring = [each for each in twin.submodules(self.stepper) if _is_block(each)]
        for block in self.deferring:
            block.__class__ = residual.deferring(block.__class__)
        pairs = zip(twin.submodules(self.reader), twin.submodules(self.stepper), strict=True)
        self.rotaries = [pair for pair in pairs if twin.changes_frequencies(pair[0])]
        for source, frozen in self.rotaries:
            with lasting():
                frozen.rope_type, frozen._buffers = "default", {"inv_freq": source.inv_freq.clone()}
        self.memory: list[Tensor] = []
        self.steps: dict[Any, Step] = {}
        self.compiled_rows: set[int] = set()

    def compile_ahead(self, *row_counts: int) -> None:
        """A product's first call compiles its kernel, so the first calls of all shapes are made side by side."""
        rows = set(row_counts) - self.compiled_rows
        if self.device.type != "cuda" or not rows:
            return
        self.compiled_rows |= rows
        stream = torch.cuda.current_stream()

        def call(first: Callable[[int], Any], m: int) -> None:
            with torch.no_grad(), torch.cuda.stream(stream):
                first(m)

        with ThreadPoolExecutor() as pool:
            for done in [pool.submit(call, first, m) for first in self.first_calls for m in rows]:
                done.result()

    def step(self, dynamic: Any, more: int, positions: Tensor, cache_name: str, constants: dict[str, Any]) -> Step:
        """One for the texts in `dynamic` and some of `more` tokens. It overwrites any other step's cache."""
        length = cache_length(dynamic.get_seq_length() + min(more, HEADROOM))
        axes = positions.shape[:-2]  # Qwen-VL places a token in time, height and width
        key = len(dynamic.layers[0].keys), length, axes, repr(constants), _invariance.is_on()
        for source, frozen in self.rotaries:  # as the prompt has left them
            frozen.inv_freq.copy_(source.inv_freq)
        if key not in self.steps:
            with lasting():
                self._make_room(dynamic, length)
                static = cache.StaticCache(self.memory, dynamic, length, self.kernels)
                step = Step(self.stepper, static, length, axes, cache_name, constants)
                if self._rehearse(step):
                    self.say("the decoding step is no CUDA graph, as the model waits for the GPU within it")
                elif self.device.type == "cuda":
                    step.capture(next((each.graph.pool() for each in self.steps.values() if each.graph), None))
            if len(self.steps) == MAX_GRAPHS:
                del self.steps[next(iter(self.steps))]
            self.steps[key] = step
        return self.steps[key]

    def _rehearse(self, step: Step) -> bool:
        try:
            return step.rehearse()
        except Exception:
            if not self.deferring:
                raise
        while self.deferring:  # the model needs its hidden states as tensors
            block = self.deferring.pop()
            block.__class__ = type(block).__bases__[0]
        return step.rehearse()

    def _make_room(self, dynamic: Any, length: int) -> None:
        sizes = [math.prod(shape) for shape in cache.shapes(dynamic, length)]
        held = [len(flat) for flat in self.memory] or [0] * len(sizes)
        if any(size > room for size, room in zip(sizes, held, strict=True)):
            self.steps.clear()
            self.memory = []
            sources = [each for layer in dynamic.layers for each in (layer.keys, layer.values)]
            self.memory = [source.new_zeros(max(pair)) for source, *pair in zip(sources, sizes, held, strict=True)]


def _is_block(module: Any) -> bool:
    return isinstance(module._modules.get("input_layernorm"), fused.Norm)


def _configs(model: Any) -> Iterator[Any]:
    configs = (vars(module).get("config") for module in twin.submodules(model))
    return (config for config in configs if hasattr(config, "_attn_implementation"))


def working_copy(given: Any) -> Any:
    """Of a dynamic cache, which replaces its tensors and never writes to them."""
    if not cache.is_plain(given):
        raise Unsupported("its cache is not a plain DynamicCache of keys and values")
    result = copy.copy(given)
    result.layers = [copy.copy(layer) for layer in given.layers]
    return result
