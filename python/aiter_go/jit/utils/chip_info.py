"""Describes the device as a gfx950, so that scripts take their MXFP4 paths."""

import torch

from aiter_go._compat import ARCH, missing_names

__all__ = ["get_cu_num", "get_device_name", "get_gfx", "get_gfx_list", "get_gfx_runtime"]
__getattr__ = missing_names(__name__)


def get_gfx() -> str:
    return ARCH


get_gfx_runtime = get_gfx


def get_gfx_list() -> list[str]:
    return [ARCH]


def get_device_name() -> str:
    return "MI350"


def get_cu_num() -> int:
    """The card's true number of multiprocessors, since scripts size their grids by it. Without a card, a gfx950's."""
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 256
