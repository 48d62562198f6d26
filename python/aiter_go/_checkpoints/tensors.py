"""Finds, checks and reads the tensors of packed layers, for any maker."""

import re
import warnings

import torch

from aiter_go._checkpoints.files import Entry, Folder
from aiter_go._checkpoints.makers import Maker
from aiter_go._formats import Packed, Scheme
from aiter_go._formats.packed import as_bytes, check_tensor

_TRAPS = {
    r"\.input_rotation$": "a run-time rotation",
    r"\.(weight_)?g_idx$": "act-order",
    r"\.pre_quant_scale$": "input smoothing",
    r"\.(act|gelu_impl)\.scales$": "AWQ's activation scales",
}
_KV_CACHE = r"\.([kvq]_(scale|zero_point)|[kv]_bias|prob_output_scale|[kvq]_proj\.output_scale)$"


def screen(entries: dict[str, Entry]) -> None:
    """Refuses the tensors that would change the result, and removes those of a quantized KV cache."""
    for name, entry in entries.items():
        for pattern, trap in _TRAPS.items():
            if re.search(pattern, name):
                raise ValueError(f"{entry} means {trap}, which aiter_go cannot run")
    if dropped := [entries.pop(name) for name in list(entries) if re.search(_KV_CACHE, name)]:
        message = f"{dropped[0]} and {len(dropped) - 1} more KV cache scales are unused: the cache stays in floats"
        warnings.warn(message, stacklevel=4)


def packed_layers(entries: dict[str, Entry], maker: Maker) -> dict[str, Entry]:
    """The layers that have packed codes or scales, each with one such tensor to name in errors."""
    layers = {}
    for name, entry in entries.items():
        layer, _, suffix = name.rpartition(".")
        has_codes = suffix == maker.suffixes["codes"] and as_bytes(entry.mapped).dtype in (torch.uint8, torch.int32)
        if has_codes or suffix == maker.suffixes["scales"]:
            layers[layer] = entry
    return layers


def take(entries: dict[str, Entry], layer: str, maker: Maker, scheme: Scheme, n: int, k: int) -> dict[str, Entry]:
    """Removes the tensors of a layer with weights [n, k] from `entries`, and checks them."""
    names, taken = {role: f"{layer}.{suffix}" for role, suffix in maker.suffixes.items()}, {}
    file = next(entries[name].file for name in names.values() if name in entries)
    for role, (shape, dtypes) in maker.shapes(scheme, n, k).items():
        if names[role] not in entries:
            raise ValueError(f"{file}: tensor {names[role]} is missing, which a layer in {scheme} needs")
        entry = taken[role] = entries.pop(names[role])
        check_tensor(entry, as_bytes(entry.mapped), shape, dtypes, f"{scheme} [{n}, {k}]")
    return taken


def read(folder: Folder, taken: dict[str, Entry], maker: Maker, scheme: Scheme, device: torch.device) -> Packed:
    stored = {role: as_bytes(folder.read(entry)) for role, entry in taken.items()}
    scalars = stored.keys() & {"global_scale", "input_scale"}
    packed = maker.to_packed(stored | {role: stored[role].reshape(()) for role in scalars}, scheme)
    for role in scalars:
        if not 0 < packed.tensors[role].item() < float("inf"):
            raise ValueError(f"{taken[role]} is {stored[role].item()}, expected a positive number")
    if not scheme.spec.has_finite_scales(packed.tensors):
        raise ValueError(f"{taken['scales']} holds NaN or infinity, expected finite scales")
    return packed.to(device)
