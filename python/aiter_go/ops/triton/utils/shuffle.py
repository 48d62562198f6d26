"""The layouts of the "preshuffle" products, as on a gfx950."""

from torch import Tensor

from aiter_go import _api, _composed, _ops
from aiter_go._compat import ARCH, missing_names, refusal

__all__ = ["shuffle_scale_gemm", "shuffle_weight", "unshuffle_scale_gemm"]
__getattr__ = missing_names(__name__)


def _require_arch(arch: str | None) -> None:
    if arch and arch != ARCH:
        raise refusal(f"the layouts of arch={arch!r}, only of {ARCH}")


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
    arch: str | None = None,
) -> Tensor:
    """`aiter_go.shuffle_weight`."""
    _require_arch(arch)
    return _api.shuffle_weight(x, layout, use_int4, is_guinterleave, gate_up, pad_k_to)


def shuffle_scale_gemm(
    scales: Tensor, arch: str | None = None, preshuffle_factor: int = 16, scale_kwidth: int = 4
) -> Tensor:
    """Lays [..., R, C] out in tiles of `preshuffle_factor` rows by `scale_kwidth` columns, a row of tiles to a row.

    The products read tiles of 32 by 8, which is the layout of `e8m0_shuffle`, and not aiter's default.
    """
    _require_arch(arch)
    plain, tall, wide = _composed.scale_bytes("scales", scales), preshuffle_factor, scale_kwidth
    if (
        min(tall, wide) < 2
        or tall % 2
        or wide % 2
        or plain.dim() < 2
        or plain.shape[-2] % tall
        or plain.shape[-1] % wide
    ):
        raise ValueError(f"scales has shape {list(plain.shape)}, expected whole tiles of {tall} by {wide}, both even")
    *leading, rows, cols = plain.shape
    quarters = plain.reshape(plain.shape[:-1].numel() // tall, 2, tall // 2, cols // wide, 2, wide // 2)
    return quarters.permute(0, 3, 5, 2, 4, 1).contiguous().view(*leading, rows // tall, cols * tall).view(scales.dtype)


def unshuffle_scale_gemm(scales_shuffled: Tensor, arch: str | None = None) -> Tensor:
    """Undoes `shuffle_scale_gemm` with tiles of 32 by 8: [R/32, 32C] becomes [R, C]."""
    _require_arch(arch)
    shape = _composed.scale_bytes("scales_shuffled", scales_shuffled).shape
    if len(shape) != 2 or shape[1] % 256:
        raise ValueError(f"scales_shuffled has shape {list(shape)}, expected [R/32, 32C] with C a multiple of 8")
    return _ops.e8m0_unshuffle(scales_shuffled, shape[0] * 32, shape[1] // 32)
