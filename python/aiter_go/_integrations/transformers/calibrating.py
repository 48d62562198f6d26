"""What the methods that calibrate need of transformers: a tokenizer, and the floats on the host."""

from typing import Any

import torch
from transformers import AutoTokenizer


def load_tokenizer(model: Any, name: str, **hub_options: Any) -> Any:
    try:
        found = AutoTokenizer.from_pretrained(name, config=model.config, trust_remote_code=False, **hub_options)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"calibration text needs a tokenizer, and none can be read from {name}: {error}") from error
    if len(found) <= len(found.all_special_ids) + 1:  # transformers makes up an empty one
        raise ValueError(f"calibration text needs a tokenizer, and {name} has none")
    return found


def only_device(device_map: Any) -> torch.device | None:
    """Where all of the model is to go, if that is one place. The map is as transformers has normalised it."""
    automatic = isinstance(device_map, str)  # "auto" and its like
    places = set(range(torch.cuda.device_count()) if automatic else (device_map or {}).values())
    return torch.device(places.pop()) if len(places) == 1 and not places & {"disk"} else None
