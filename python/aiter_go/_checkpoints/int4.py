"""Moves 4-bit integers, without loss, between the makers' words and those that the int4 kernel reads.

A word is an int32 of eight values. GPTQ and compressed-tensors fill it in order, the lowest nibble first: codes along
the inputs, zero points along the outputs. The kernel reads AWQ's words, which run along the outputs in `_AWQ_ORDER`.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import pad

ONES = 0x11111111
EIGHTS = -0x77777778  # 0x88888888: the zero points of symmetric weights

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each output


class BadValues(ValueError):
    """Has the role of a stored tensor, and what to say after that tensor's name."""


def _transpose_nibbles(words: Tensor) -> Tensor:
    """In place on [rows, 8, columns]: nibble j of word i trades places with nibble i of word j."""
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        low, high = words.unflatten(1, (-1, 2, step)).unbind(2)
        difference = (low >> 4 * step).bitwise_xor_(high).bitwise_and_(mask)
        high ^= difference
        low ^= difference.bitwise_left_shift_(4 * step)
    return words


def codes_to_awq(words: Tensor, k: int) -> Tensor:
    """From [K / 8, N] to [K, N / 8], both rounded up."""
    if ragged := -words.shape[1] % 8:
        words = pad(words, (0, ragged))
    squares = torch.stack([words[:, output::8] for output in _AWQ_ORDER], 1)
    return _transpose_nibbles(squares).flatten(0, 1)[:k]


def codes_from_awq(codes: Tensor) -> Tensor:
    """From [K, N / 8] to [K / 8, N], rounded up."""
    squares = pad(codes, (0, 0, 0, -len(codes) % 8)).contiguous().unflatten(0, (-1, 8))  # pad copies
    _transpose_nibbles(squares)
    return torch.stack([squares[:, nibble] for nibble in _AWQ_NIBBLES], -1).flatten(1)


def to_words(values: Tensor) -> Tensor:
    """Packs values from 0 to 15 along their last axis."""
    values = pad(values, (0, -values.shape[-1] % 8)).to(torch.uint8)
    return (values[..., ::2] | values[..., 1::2] << 4).flatten().view(torch.int32).view(*values.shape[:-1], -1)


def _reordered(words: Tensor, sources: list[int]) -> Tensor:
    result = torch.zeros_like(words, memory_format=torch.contiguous_format)
    for nibble, source in enumerate(sources):
        result |= (words >> 4 * source & 15) << 4 * nibble
    return result


def zeros_to_awq(words: Tensor) -> Tensor:
    return _reordered(words, _AWQ_ORDER)


def zeros_from_awq(words: Tensor) -> Tensor:
    return _reordered(words, _AWQ_NIBBLES)


def is_symmetric(zeros: Tensor) -> bool:
    return bool((zeros == EIGHTS).all())


def half_scales(scales: Tensor) -> Tensor:
    """The kernel's scales have 16 bits. Those in fp32 take the type that holds them best."""
    if scales.dtype != torch.float32:
        return scales
    errors = {
        dtype: torch.where(scales == 0, 0, scales.to(dtype) / scales - 1).abs().max().item()
        for dtype in (torch.float16, torch.bfloat16)
    }
    dtype = min(errors, key=errors.__getitem__)
    if errors[dtype]:
        warnings.warn("the checkpoint's int4 scales are in fp32, and are rounded to 16 bits", stacklevel=1)
    return scales.to(dtype)


def sort_groups(codes: Tensor, groups: Tensor, group_size: int) -> dict[str, Tensor]:
    """For AWQ's `codes` whose input k is in group `groups[k]`, as act-order leaves them.

    The kernel wants each group's inputs side by side. So the codes are sorted, and `input_order` sorts each input.
    """
    in_order = torch.arange(len(codes), device=groups.device) // group_size
    if (groups == in_order).all() or (groups == -1).all():  # compressed-tensors marks an unused one so
        return {"codes": codes}
    found, order = groups.sort(stable=True)
    if (found != in_order).any():
        raise BadValues("groups", f"does not put {group_size} inputs in each group")
    return {"codes": codes[order], "input_order": order.int()}


def input_groups(order: Tensor | None, k: int, group_size: int) -> Tensor:
    """The group of each input."""
    return ((torch.arange(k) if order is None else order.argsort()) // group_size).int()


def unsorted(codes: Tensor, order: Tensor | None) -> Tensor:
    """Undoes `sort_groups`."""
    return codes if order is None else codes[order.argsort()]
