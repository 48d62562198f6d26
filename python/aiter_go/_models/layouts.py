"""How each maker names and stores the tensors of a packed layer."""

import dataclasses
import re
import warnings
from collections import defaultdict

import torch
from torch import Tensor

from aiter_go._models.files import Entry, Folder
from aiter_go._models.linear import cast_if_exact
from aiter_go._models.packed import Packed, Scheme

SUFFIXES = {
    "compressed-tensors": {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "global_scale": "weight_global_scale",
        "input_scale": "input_global_scale",
    },
    "quark": {"codes": "weight", "scales": "weight_scale"},
    "modelopt": {
        "codes": "weight",
        "scales": "weight_scale",
        "global_scale": "weight_scale_2",
        "input_scale": "input_scale",
    },
    "awq": {"codes": "qweight", "scales": "scales", "zeros": "qzeros"},
    "gpt-oss": {"codes": "blocks", "scales": "scales"},  # as `split_experts` names them
}

_TRAPS = {
    r"\.input_rotation$": "a run-time rotation",
    r"\.(weight_)?g_idx$": "act-order",
    r"\.pre_quant_scale$": "input smoothing",
    r"\.(act|gelu_impl)\.scales$": "AWQ's activation scales",
}
_KV_CACHE = r"\.([kvq]_(scale|zero_point)|[kv]_bias|prob_output_scale|[kvq]_proj\.output_scale)$"
_AS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


def screen(entries: dict[str, Entry]) -> None:
    """Refuses the tensors that would change the result, and removes those of a quantized KV cache."""
    for name, entry in entries.items():
        for pattern, trap in _TRAPS.items():
            if re.search(pattern, name):
                raise ValueError(f"{entry} means {trap}, which aiter_go cannot run")
    if dropped := [entries.pop(name) for name in list(entries) if re.search(_KV_CACHE, name)]:
        message = f"{dropped[0]} and {len(dropped) - 1} more KV cache scales are unused: the cache stays in floats"
        warnings.warn(message, stacklevel=4)


def split_experts(entries: dict[str, Entry]) -> None:
    """Replaces gpt-oss's stacked `experts.P_blocks`, `_scales` and `_bias` by `experts.I.P.blocks` and so on."""
    stacked = {name: re.fullmatch(r"(.*\.experts)\.(\w+)_(blocks|scales|bias)", name) for name in entries}
    packed = {match[1] for match in stacked.values() if match and match[3] != "bias"}
    for name, match in stacked.items():
        if match and match[1] in packed:
            entry, rank = entries.pop(name), {"blocks": 4, "scales": 3, "bias": 2}[match[3]]
            if entry.mapped.dim() != rank:
                raise ValueError(f"{entry} has shape {list(entry.mapped.shape)}, expected {rank} dimensions")
            for expert, part in enumerate(entry.mapped.flatten(2) if rank == 4 else entry.mapped):
                part_entry = dataclasses.replace(entry, mapped=part, expert=expert)
                entries[f"{match[1]}.{expert}.{match[2]}.{match[3]}"] = part_entry


def stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `split_experts`, for tensors that come in the experts' order."""
    stacks, others = defaultdict(list), {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.(blocks|scales|bias)", name):
            part = tensor.unflatten(1, (-1, 16)) if match[3] == "blocks" else tensor
            stacks[f"{match[1]}.{match[2]}_{match[3]}"].append(part)
        else:
            others[name] = tensor
    return others | {name: torch.stack(parts) for name, parts in stacks.items()}


def packed_layers(entries: dict[str, Entry], layout: str) -> dict[str, Entry]:
    """The layers that have packed codes or scales, each with one such tensor to name in errors."""
    suffixes, layers = SUFFIXES[layout], {}
    for name, entry in entries.items():
        layer, _, suffix = name.rpartition(".")
        has_codes = suffix == suffixes["codes"] and entry.mapped.dtype in (torch.uint8, torch.int32, *_AS_BYTES)
        if has_codes or suffix == suffixes["scales"]:
            layers[layer] = entry
    return layers


def take(entries: dict[str, Entry], layer: str, layout: str, scheme: Scheme, n: int, k: int) -> dict[str, Entry]:
    """Removes the tensors of a layer with weights [n, k] from `entries`, and checks them."""
    shapes, taken = scheme.shapes(n, k), {}
    names = {role: f"{layer}.{suffix}" for role, suffix in SUFFIXES[layout].items()}
    file = next(entries[name].file for name in names.values() if name in entries)
    if scheme.format == "nvfp4" and scheme.activations:
        shapes["input_scale"] = shapes["global_scale"]
    for role, (shape, dtypes) in shapes.items():
        if names[role] not in entries:
            raise ValueError(f"{file}: tensor {names[role]} is missing, which a layer in {scheme} needs")
        entry = taken[role] = entries.pop(names[role])
        found = _as_bytes(entry.mapped)
        if found.dtype not in dtypes:
            raise ValueError(f"{entry} has dtype {found.dtype}, expected {' or '.join(map(str, dtypes))} for {scheme}")
        if found.shape != shape and not (shape == () and found.numel() == 1):
            raise ValueError(f"{entry} has shape {list(found.shape)}, expected {list(shape)} for {scheme} [{n}, {k}]")
    return taken


def _as_bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype in _AS_BYTES else x


def read(folder: Folder, taken: dict[str, Entry], layout: str, scheme: Scheme, device: torch.device) -> Packed:
    tensors = {role: _as_bytes(folder.read(entry)) for role, entry in taken.items()}
    if layout == "compressed-tensors" and scheme.format == "nvfp4":
        tensors["global_divisor"] = tensors["global_scale"].reshape(())
    for role in tensors.keys() & {"global_scale", "input_scale"}:
        stored = tensors[role].reshape(())
        tensors[role] = stored.reciprocal() if layout == "compressed-tensors" else stored
        if not 0 < tensors[role].item() < float("inf"):
            raise ValueError(f"{taken[role]} is {stored.item()}, expected a positive number")
    return Packed(scheme, {role: tensor.to(device) for role, tensor in tensors.items()})


def write(packed: Packed, layer: str, layout: str) -> dict[str, Tensor]:
    tensors = {role: tensor.cpu().contiguous() for role, tensor in packed.tensors.items()}
    divisor = tensors.pop("global_divisor", None)
    if layout == "compressed-tensors":
        for role in tensors.keys() & {"global_scale", "input_scale"}:
            tensors[role] = tensors[role].reciprocal().reshape(1)
        if divisor is not None:
            tensors["global_scale"] = divisor.reshape(1)
    if layout == "awq":
        tensors["scales"] = cast_if_exact(tensors["scales"], torch.float16)
    return {f"{layer}.{SUFFIXES[layout][role]}": tensor for role, tensor in tensors.items()}
