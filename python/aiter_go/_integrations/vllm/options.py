"""What users write under "aiter_go" in vLLM's `--additional-config`."""

from typing import Any

from aiter_go._formats import DEFAULT_FORMAT
from aiter_go._formats.base import check_precision
from aiter_go._integrations.vllm import NAME

QUANTIZING = {"format": DEFAULT_FORMAT, "skip": (), "head": False, "group_size": None}


def read(additional_config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The precision, and those of QUANTIZING that are given."""
    given, known = additional_config.get(NAME, {}), ["precision", *QUANTIZING]
    if not isinstance(given, dict) or given.keys() - known:
        raise ValueError(f"--additional-config has {given!r} for {NAME}, expected an object with some of {known}")
    return check_precision(given.get("precision", "exact")), {key: given[key] for key in QUANTIZING if key in given}
