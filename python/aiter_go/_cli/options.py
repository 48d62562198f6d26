"""Reads the options that several commands share."""

import torch


def size(text: str) -> int:
    if not 0 < int(text) < 2**31:
        raise ValueError(text)
    return int(text)


def choose_device(name: str | None) -> torch.device:
    cards = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    present = ["cpu", *["cuda"][:cards], *(f"cuda:{index}" for index in range(cards))]
    if name is not None and name not in present:
        raise ValueError(f"--device got {name!r}, expected one that torch finds here: {', '.join(present)}")
    return torch.device(name or ("cuda" if cards else "cpu"))
