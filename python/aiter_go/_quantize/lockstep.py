"""Runs a model on many batches at once, so that all of them pass through a block before any enters the next.

Each batch has the model's own `forward` to itself, in a thread that waits at the entry of each block. Nothing is
replayed, so any module will do, whatever it passes between its blocks. Only one thread runs at a time.
"""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from aiter_go._quantize.placement import Call, Placement, substituted


def find_blocks(module: nn.Module, layers: Collection[nn.Module]) -> list[nn.Module]:
    """The members of the outermost lists of modules that hold some of `layers`. Without such a list, `module`."""

    def holders(parent: nn.Module) -> list[nn.Module]:
        return [child for child in parent.children() if any(inner in layers for inner in child.modules())]

    def members(parent: nn.Module, listed: bool) -> Iterator[nn.Module]:
        children = holders(parent)
        repeats = isinstance(parent, nn.Sequential) and len({*map(type, children)}) < len(children)
        if listed and not isinstance(parent, (nn.ModuleList, nn.ModuleDict)):
            yield parent
            return
        for child in children:
            yield from members(child, listed or repeats or isinstance(parent, nn.ModuleList))

    return list(dict.fromkeys(members(module, False))) or [module]


class _Stop(BaseException):
    """Ends a thread's `forward` early."""


class _Run(threading.Thread):
    def __init__(self, model: nn.Module, batch: Call) -> None:
        super().__init__(daemon=True)
        self.model, self.batch = model, batch
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.resumed, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.cancelled = False
        self.block: nn.Module | None = None  # where it waits, and with what
        self.call = batch
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            with torch.no_grad(), torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                self.model(*self.batch.args, **self.batch.kwargs)
        except _Stop:
            pass
        except BaseException as error:
            self.error = error
        finally:
            self.paused.release()

    def wait_at(self, block: nn.Module, call: Call) -> None:
        self.block, self.call = block, call
        self.paused.release()
        self.resumed.acquire()
        self.block, self.call = None, self.batch
        if self.cancelled:
            raise _Stop

    def advance(self) -> None:
        """For the main thread: returns when this one waits again, or has ended."""
        if self.ident is None:
            self.start()
        else:
            self.resumed.release()
        self.paused.acquire()
        if self.error is not None:
            raise self.error


class Lockstep(contextlib.ExitStack):
    """Once entered, `next_block()` and `opened(block)` in turn take the batches through the model.

    An open block lies on `device`, or stays where it is if that is None. A run ends when it has called `last`.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: list[Call],
        blocks: list[nn.Module],
        device: torch.device | None,
        last: nn.Module | None,
    ) -> None:
        super().__init__()
        self.runs = [_Run(model, batch) for batch in batches]
        self.ahead, self.device, self.last = list(blocks), device, last
        self.open: dict[nn.Module, Placement] = {}

    def __enter__(self) -> "Lockstep":
        for block in self.ahead:
            self.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
            self.enter_context(block.register_forward_hook(self._leave))
        if self.last is not None:
            self.enter_context(self.last.register_forward_pre_hook(self._stop))
        self.callback(self._cancel)
        return self

    def next_block(self) -> nn.Module | None:
        """The first block at which a batch waits."""
        for run in self.runs:
            if run.ident is None:
                run.advance()
        waiting = {run.block for run in self.runs}
        return next((block for block in self.ahead if block in waiting), None)

    @contextlib.contextmanager
    def opened(self, block: nn.Module) -> Iterator[Call]:
        """Yields the first call that waits there, for trials of `block.forward`. Then the batches pass."""
        placement, waiting = Placement(block, self.device), [run for run in self.runs if run.block is block]
        self.ahead.remove(block)
        with substituted(placement.tensors()):
            yield placement.arguments(waiting[0].call)
            self.open = {block: placement}
            try:
                for run in waiting:
                    run.advance()
            except BaseException:
                self._cancel()  # before the weights change under a thread
                raise
            self.open = {}

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        run, call = threading.current_thread(), Call(args, kwargs)
        if isinstance(run, _Run) and block in self.ahead:
            run.wait_at(block, call)
        if block in self.open:
            call = self.open[block].arguments(call)
        return call.args, call.kwargs

    def _leave(self, block: nn.Module, args: Any, output: Any) -> Any:
        return self.open[block].results(output) if block in self.open else output

    def _stop(self, *_: Any) -> None:
        if isinstance(threading.current_thread(), _Run):
            raise _Stop

    def _cancel(self) -> None:
        for run in self.runs:
            run.cancelled = True
            run.resumed.release()
            if run.is_alive():
                run.join()
