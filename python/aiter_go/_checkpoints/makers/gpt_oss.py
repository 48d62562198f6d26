"""OpenAI's gpt-oss: MXFP4 experts, stacked in one tensor for each projection."""

import dataclasses
import re
from collections import defaultdict

import torch
from torch import Tensor

from aiter_go._checkpoints.files import Entry
from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings, listed, matches
from aiter_go._formats import Scheme


class GptOss(Maker):
    name, quant_method = "gpt-oss", "mxfp4"
    formats = ("mxfp4",)
    suffixes = {"codes": "blocks", "scales": "scales"}  # as `split` names them

    def read_config(self, settings: Settings) -> Recipe:
        kept = listed(settings, "modules_to_not_convert", regex=True)

        def excludes(layer: Layer) -> bool:
            experts = layer.name.rsplit(".", 2)[0]
            return any(matches(experts, f"re:{name}") or experts.endswith(name) for name in kept)

        return Recipe(self, lambda *_: Scheme("mxfp4"), excludes)

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        return {"quant_method": self.quant_method, "modules_to_not_convert": floats}

    def refusal(self, model_type: str, layers: dict[str, Scheme]) -> str | None:
        experts = all(name.endswith(("gate_up_proj", "down_proj")) for name in layers)
        if model_type == "gpt_oss" and experts and set(layers.values()) == {Scheme("mxfp4")}:
            return None
        return "holds only a gpt-oss model's weight-only MXFP4 experts"

    def split(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Replaces the stacked `experts.P_blocks`, `_scales` and `_bias` by `experts.I.P.blocks` and so on."""
        entries = dict(entries)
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
        return entries

    def join(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """For tensors that come in the experts' order."""
        stacks, others = defaultdict(list), {}
        for name, tensor in tensors.items():
            if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.(blocks|scales|bias)", name):
                part = tensor.unflatten(1, (-1, 16)) if match[3] == "blocks" else tensor
                stacks[f"{match[1]}.{match[2]}_{match[3]}"].append(part)
            else:
                others[name] = tensor
        return others | {name: torch.stack(parts) for name, parts in stacks.items()}
