"""Puts rows of several packed layers together as one, without changing a weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aiter_go._formats.base import INPUT_STEPS, Tensors
from aiter_go._formats.packed import Packed

Part = tuple[Packed, Tensor]  # a layer, and the numbers of some of its rows; -1 stands for a row of zeros


def can_follow(part: Part, before: Part) -> bool:
    """Whether `gather` can put the rows of one right after those of the other."""
    (packed, _), (other, rows) = part, before
    ours, theirs = packed.tensors, other.tensors
    return (
        packed.scheme == other.scheme
        and len(rows) % packed.scheme.spec.word == 0
        and ours["scales"].dtype == theirs["scales"].dtype
        and ours.keys() & INPUT_STEPS == theirs.keys() & INPUT_STEPS
        and all(torch.equal(ours[role], theirs[role]) for role in ours.keys() & INPUT_STEPS)
    )


def gather(parts: Sequence[Part]) -> Packed:
    """For a weight-only product. Where the parts' global scales differ, the result has one for each row."""
    first, spec = parts[0][0], parts[0][0].scheme.spec
    pieces = [spec.select(packed.tensors, rows) for packed, rows in parts]
    tensors: Tensors = {role: torch.cat([piece[role] for piece in pieces], spec.rows_axis) for role in pieces[0]}
    tensors |= {role: tensor for role, tensor in first.tensors.items() if role in ("global_scale", *INPUT_STEPS)}
    if "global_scale" in tensors and len({packed.tensors["global_scale"].item() for packed, _ in parts}) > 1:
        tensors["global_scale"] = torch.cat(
            [packed.tensors["global_scale"].expand(len(rows)) for packed, rows in parts]
        )
    return Packed(first.scheme, tensors)
