"""What `kernels` does on a GPU, for a CPU and in as few calls as can be.

The weights of a product push the interpreter and torch out of the caches, so that each call between two products costs
about 10 us, however little it computes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aiter_go import _ops
from aiter_go._integrations.optimize.fused import gate

__all__ = ["add_and_norm", "gate", "rms_norm", "rotate", "write"]


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * (weight + offset)`."""
    return _norm(x, None, weight, eps, offset)[1]


def add_and_norm(x: Tensor, addend: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The sum of two tensors of one shape and dtype, and its `rms_norm`."""
    return _norm(x, addend, weight, eps, offset)


def _norm(x: Tensor, addend: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """Our quantizing norm also gives the floats. Its codes, which nobody wants here, cost less than one more call."""
    if offset:
        weight = weight.float() + offset
    if x.shape[-1] % 2 or torch.float64 in (x.dtype, weight.dtype):  # which that does not take
        total = x if addend is None else x + addend
        return total, F.rms_norm(total.double(), x.shape[-1:], weight.double(), eps).to(x.dtype)
    _, _, normed, _, total = _ops.norm_quantize(x, weight, eps, None, None, 0.0, addend, "plain", True)
    return x if total is None else total, normed


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, turned: int) -> tuple[Tensor, Tensor]:
    """The rotary embedding of q and k [batch, head, token, width]: column i pairs with i + `turned` / 2.

    The tables are [batch or 1, token, `turned` or half of it]. Columns from `turned` on pass unchanged.
    """
    if cos.shape[-1] != turned:
        cos, sin = cos.tile(2), sin.tile(2)
    both = torch.cat([q, k], 1)
    own = both if turned == both.shape[-1] else both[..., :turned]
    partners = own.roll(turned // 2, -1)
    partners[..., : turned // 2].neg_()
    own.mul_(cos.unsqueeze(1)).addcmul_(partners, sin.unsqueeze(1))
    return both.split_with_sizes((q.shape[1], k.shape[1]), 1)  # type: ignore[return-value]


def write(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> None:
    """Puts one token's k and v into slot `position` modulo the slots of [batch, head, slot, width]."""
    slot = int(position) % keys.shape[2]
    keys.narrow(2, slot, 1).copy_(k)
    values.narrow(2, slot, 1).copy_(v)
