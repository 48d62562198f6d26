"""What aiter's scripts compare and time with."""

import copy
import functools
import inspect
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from aiter_go._compat import logger, missing_names

__all__ = ["benchmark", "checkAllclose", "perftest", "run_iters", "run_perftest"]
__getattr__ = missing_names(__name__)

_Function = Callable[..., Any]


def checkAllclose(
    a: Tensor,
    b: Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    tol_err_ratio: float = 0.05,
    msg: str = "",
    printNum: int = 8,
    printLog: bool = True,
    max_abs_delta: float | None = None,
    catastrophic_check: bool = False,
) -> float:
    """Returns the share of elements that are not close, and logs it. As in aiter, an ordinary mismatch does not raise.

    A gross one raises AssertionError: a difference above `max_abs_delta`, or else with `catastrophic_check` a value
    that is not finite or a difference above half of `max(|b|, 1)`. Without `printLog`, a failing share is returned.
    """
    a, b = torch.broadcast_tensors(a, b)
    wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol)
    title = f"{msg}[checkAllclose {atol=} {rtol=}"
    if not (count := int(wrong.sum())):
        if printLog:
            logger.info("%s passed~]", title)
        return 0
    share, ours, theirs = count / a.numel(), a[wrong], b[wrong]
    largest = (ours.double() - theirs.double()).abs().max().item()
    if max_abs_delta is not None:
        gross = not largest <= max_abs_delta
    else:
        gross = (
            catastrophic_check
            and b.is_floating_point()
            and not largest <= max(b.nan_to_num(0, 0, 0).abs().max().item(), 1) / 2
        )
    if not printLog:
        return 1.0 if gross and share < tol_err_ratio else share
    verdict = "catastrophic" if gross else "failed" if share > tol_err_ratio else "warning"
    summary = f"{title} {verdict}!] {count} of {a.numel()} elements differ ({share:.1%}), by up to {largest:g}"
    logger.info("%s\n    a: %s\n    b: %s", summary, ours[:printNum].tolist(), theirs[:printNum].tolist())
    if gross:
        raise AssertionError(summary)
    return share


def benchmark() -> Callable[[_Function], _Function]:
    """Makes a function return a row for a table: its arguments by name, and the entries of the dict that it returns."""

    def decorate(function: _Function) -> _Function:
        def tabulate(*args: Any, **kwargs: Any) -> dict[str, Any]:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            shown = (f"{name}={getattr(value, 'shape', value)}" for name, value in bound.arguments.items())
            logger.info("calling %s(%s)", function.__name__, ", ".join(shown))
            return {**bound.arguments, **(function(*args, **kwargs) or {})}

        return tabulate

    return decorate


def run_iters(num_iters: int, func: _Function, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of the last call."""
    result = None
    for _ in range(num_iters):
        result = func(*args, **kwargs)
    return result


def perftest(
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
) -> Callable[[_Function], _Function]:
    """Makes a function return its result and the mean microseconds of `num_iters` calls.

    That is the time in which the GPU runs their kernels, or the clock's if they launch none. The calls take turns on
    `num_rotate_args` copies of the arguments; 0 means enough to outgrow the GPU's cache. The last gets the originals.
    """
    if num_iters < 1:
        raise ValueError(f"num_iters is {num_iters}, expected 1 or more")

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> tuple[Any, float]:
            count = min(num_rotate_args if num_rotate_args > 0 else _copies([*args, *kwargs.values()]), num_iters)
            turns = [(args, kwargs), *(copy.deepcopy((args, kwargs)) for _ in range(count - 1))]
            run_iters(max(num_warmup, 1), functools.partial(function, *args, **kwargs))  # the first call compiles

            def repeat() -> Any:
                for left in reversed(range(num_iters)):
                    result = function(*turns[left % count][0], **turns[left % count][1])
                return result

            result, microseconds = _measure(repeat)
            return result, microseconds / num_iters

        return timed

    return decorate


def run_perftest(
    func: _Function,
    *args: Any,
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    needTrace: bool = False,
    use_cuda_event: bool = False,
    **kwargs: Any,
) -> tuple[Any, float]:
    """One call of `func` under `perftest`."""
    return perftest(num_iters, num_warmup, num_rotate_args=num_rotate_args)(func)(*args, **kwargs)


def _copies(arguments: list[Any]) -> int:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor) and argument.is_cuda]
    if not (size := sum(tensor.nbytes for tensor in tensors)):
        return 1
    return math.ceil(2 * torch.cuda.get_device_properties(tensors[0].device).L2_cache_size / size)


def _by_the_clock(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1e6


def _measure(work: Callable[[], Any]) -> tuple[Any, float]:
    if not torch.cuda.is_initialized():
        return _by_the_clock(work)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        result, elapsed = _by_the_clock(work)
        torch.cuda.synchronize()
    spans = [event.time_range for event in trace.events() or () if event.device_type == DeviceType.CUDA]
    busy, reached = 0.0, -math.inf
    for span in sorted(spans, key=lambda span: span.start):  # a kernel may start before the last has ended
        busy += max(span.end - max(span.start, reached), 0)
        reached = max(reached, span.end)
    return result, busy or elapsed
