"""What every operator must compute, in plain torch on any device, and tools for awkward operands.

Nothing here imports aiter_go. Packed data and 8-bit scales come back as uint8, and decoded values as float64.
"""

import math

import torch
import torch.nn.functional as F

ROUNDINGS = ("floor", "rceil", "even", "ceil")  # in the order of aiter's round_mode
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
UNIT_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-24}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def ceil_div(n, d):
    return -(-n // d)


def round_up(n, d):
    return ceil_div(n, d) * d


def u8(x):
    return x.view(torch.uint8)


def _lookup(values, index):
    return torch.tensor(values, dtype=torch.float64, device=index.device)[index.long()]


def _blocks(x, size):
    """[..., K] as [..., blocks, size], the last block padded with zeros."""
    return F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (ceil_div(x.shape[-1], size), size))


def _divide(x, divisor):
    """A true division: given a Python number, torch's CUDA kernel multiplies by its reciprocal."""
    return x / torch.full_like(x, divisor)


# FP4


def e2m1_codes(x, negative):
    """The nearest code of each value, ties to the even one."""
    codes = negative.to(torch.uint8) * 8
    for above in range(1, 8):
        middle = (E2M1[above - 1] + E2M1[above]) / 2
        codes += x.abs() > middle if above % 2 else x.abs() >= middle
    return codes


def pack(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(q):
    return torch.stack([u8(q) & 15, u8(q) >> 4], -1).flatten(-2)


def decode_e2m1(q):
    return _lookup([*E2M1, *(-value for value in E2M1)], unpack(q))


def decode_e8m0(scale):
    return _lookup([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], u8(scale))


def decode_e4m3(scale):
    return _lookup(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist(), u8(scale))


def quantize_mxfp4(x, rounding="even"):
    """(codes [..., K/2], scales [..., ceil(K/32)])"""
    blocks = _blocks(x.double(), 32)
    finite = blocks.isfinite().all(-1)
    blocks = torch.where(finite[..., None], blocks, 0.0)
    largest = blocks.abs().amax(-1)
    bits = largest.contiguous().view(torch.int64)
    e, f = (bits >> 52) - 1023, (bits & (2**52 - 1) | 1023 << 52).view(torch.float64)
    bump = {"floor": f > 2, "rceil": f > 1.5, "even": f >= 1.75, "ceil": f > 1}[rounding]
    scale = (e + 125 + bump).clamp(min=1 if rounding in ("rceil", "ceil") else 0)
    scale = torch.where(largest == 0, 0, scale).to(torch.uint8)
    codes = e2m1_codes(blocks / decode_e8m0(scale)[..., None], blocks.signbit())
    return pack(codes.flatten(-2)[..., : x.shape[-1]]), scale.masked_fill(~finite, 255)


def decode_mxfp4(q, scale):
    values = decode_e2m1(q)
    return values * decode_e8m0(scale).repeat_interleave(32, -1)[..., : values.shape[-1]]


def quantize_nvfp4(x, global_scale=None):
    """ModelOpt's recipe, in fp32: (codes [..., K/2], scales [..., K/16], global scale [])"""
    blocks = _blocks(x.float(), 16)
    finite = blocks.isfinite().all(-1)
    blocks = torch.where(blocks.isfinite(), blocks, 0.0)
    if global_scale is None:
        global_scale = _divide(blocks.abs().max(), 2688)
        global_scale = torch.where(global_scale == 0, 1.0, global_scale)
    g = torch.as_tensor(global_scale, dtype=torch.float32, device=x.device).reshape(())
    ideal = blocks.abs().amax(-1) / (6 * g)
    scale = torch.where(ideal == 0, 1.0, ideal).clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
    codes = e2m1_codes(blocks / (scale.float() * g)[..., None], blocks < 0)
    codes = codes.masked_fill(~finite[..., None] | (blocks == 0), 0)
    return pack(codes.flatten(-2)), u8(scale).masked_fill(~finite, 0x7F), g


def decode_nvfp4(q, scale, global_scale=1.0):
    return decode_e2m1(q) * decode_e4m3(scale).repeat_interleave(16, -1) * float(global_scale)


# AWQ


def pack_awq(nibbles):
    """Integers 0..15 [rows, N] as int32 [rows, N/8]."""
    words = (_blocks(nibbles.long(), 8) << torch.tensor(AWQ_SHIFTS, device=nibbles.device)).sum(-1)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def unpack_awq(words):
    return (words.long()[..., None] >> torch.tensor(AWQ_SHIFTS, device=words.device) & 15).flatten(-2)


def decode_awq(qweight, scales, qzeros, dtype=None):
    """[K, N]. The format is defined as rounded to the dtype of the activations, or else of its scales."""
    group = qweight.shape[0] // scales.shape[0]
    steps = unpack_awq(qweight) - unpack_awq(qzeros).repeat_interleave(group, 0)
    return (steps.float() * scales.float().repeat_interleave(group, 0)).to(dtype or scales.dtype).double()


def quantize_awq(weight, group_size, dtype):
    """Ordinary weights [N, K] rounded to 15 steps that span each group and zero: (qweight, scales, qzeros)"""
    groups = _blocks(weight.float(), group_size)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    step = _divide(torch.where(high == low, 1e-5, high - low), 15).to(dtype)
    zero = (-low / step.float()).round().clamp(0, 15)
    codes = ((groups / step.float()).round() + zero).clamp(0, 15)
    return pack_awq(codes.flatten(1).T), step[..., 0].T.contiguous(), pack_awq(zero[..., 0].T)


# Layouts


def shuffle_weight(x, layout=(16, 16)):
    """Interleaves the 16-byte pieces of each group of layout[0] rows."""
    data = u8(x.contiguous())
    pieces = data.reshape(-1, layout[0], data.shape[-1] // 16, 16)
    return pieces.transpose(1, 2).reshape(data.shape).view(x.dtype)


def pad_scale(scale, padding=0, row_multiple=256):
    rows, cols = scale.shape
    return F.pad(u8(scale), (0, -cols % 8, 0, -rows % row_multiple), value=padding)


def e8m0_shuffle(scale, padding=0, row_multiple=256):
    """aiter leaves the padding uninitialised, and vLLM pads rows only to 32."""
    padded = pad_scale(scale, padding, row_multiple)
    width = padded.shape[1]
    r, c = torch.arange(len(padded), device=scale.device)[:, None], torch.arange(width, device=scale.device)
    index = r // 32 * 32 * width + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    shuffled = padded.new_empty(padded.numel())
    shuffled[index.flatten()] = padded.flatten()
    return shuffled.view(padded.shape)


# Checks


def _assert_all(ok, what, **values):
    if not ok.all():
        first = tuple((~ok).nonzero()[0].tolist())
        seen = ", ".join(f"{name} {value[first].item()!r}" for name, value in values.items())
        raise AssertionError(f"{int((~ok).sum())} of {list(ok.shape)} elements {what}; first at {first}: {seen}")


def bits(x):
    """The same memory as integers."""
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def assert_same(got, want):
    """Equal shapes and bits. Any NaN equals any other, and one-byte dtypes equal each other."""
    assert got.shape == want.shape
    if got.element_size() == want.element_size() == 1:
        got, want = u8(got), u8(want)
    assert got.dtype == want.dtype
    want = want.to(got.device)
    _assert_all((bits(got) == bits(want)) | (got.isnan() & want.isnan()), "differ", got=got, want=want)


def assert_product(y, x64, w64, *, hostile=False, alpha=1.0, addend=None):
    """y is alpha * x64 @ w64^T + addend within the promised bound, and non-finite only where it must be."""
    assert y.shape == (*x64.shape[:-1], w64.shape[0])
    tainted = ~(x64.isfinite().all(-1)[..., None] & w64.isfinite().all(-1))
    x64, w64 = x64.nan_to_num(0, 0, 0), w64.nan_to_num(0, 0, 0)
    want = alpha * (x64 @ w64.T)
    bound = x64.shape[-1] * 2.0 ** (-24 if hostile else -27) * abs(alpha) * (x64.abs() @ w64.abs().T)
    if alpha != 1 or addend is not None:  # scaling and adding are fp32 operations of their own
        addend = torch.zeros_like(want) if addend is None else addend.double()
        bound += 2.0**-22 * (want.abs() + addend.abs())
        want = want + addend
    info, u = torch.finfo(y.dtype), UNIT_ROUNDOFF[y.dtype]
    bound += u * want.abs().clamp(min=info.smallest_normal)  # underflow is gradual
    got = y.detach().double()
    overflowed = got.isinf() & (got.sign() == want.sign()) & (want.abs() + bound > info.max)
    ok = torch.where(tainted, ~got.isfinite(), ((got - want).abs() <= bound) | overflowed)
    _assert_all(ok, "miss the bound", got=got, want=want, bound=bound, must_be_non_finite=tainted)


# Operands. They are drawn on the CPU, so a seed means the same data on every device.


def pick(choices):
    return choices[torch.randint(len(choices), ()).item()]


def random_floats(*shape, device, dtype=torch.bfloat16, kind="normal"):
    x = torch.randn(shape)
    if kind == "heavy":
        x *= (2 * torch.randn(shape)).exp().clamp(max=4096)
    elif kind == "positive":
        x = x.abs() + 1
    else:
        assert kind == "normal"
    return x.to(dtype).to(device)


def random_bytes(*shape, device, low=0, high=255):
    return torch.randint(low, high + 1, shape, dtype=torch.uint8).to(device)


def random_mxfp4(rows, k, device, low=124, high=130):
    """(codes, scales), with scale bytes from low to high."""
    scale = random_bytes(rows, ceil_div(k, 32), device=device, low=low, high=high)
    return random_bytes(rows, k // 2, device=device), scale


def random_nvfp4(rows, k, device):
    """(codes, scales from 1/8 to 4 as float8_e4m3fn)"""
    scale = random_bytes(rows, k // 16, device=device, low=0x20, high=0x48)
    return random_bytes(rows, k // 2, device=device), scale.view(torch.float8_e4m3fn)


def random_awq(n, k, group, device, dtype=torch.float16):
    """(qweight, scales, qzeros)"""
    qweight, qzeros = (pack_awq(torch.randint(16, (rows, n))).to(device) for rows in (k, k // group))
    return qweight, (0.01 + 0.1 * torch.rand(k // group, n)).to(dtype).to(device), qzeros


LAYOUTS = ("contiguous", "offset", "misaligned", "row_gaps", "odd_row_gaps", "element_gaps", "column_major")


class Guarded:
    """`tensor` is a copy of x in one of LAYOUTS, with bytes 0xFF all around and between its elements.

    Those bytes are NaN as a float or a scale, so a stray read spoils the result; `assert_intact` finds stray writes.
    With gaps or column-major order, no two axes merge.
    """

    def __init__(self, x, layout="contiguous"):
        assert layout in LAYOUTS
        axes = range(x.dim()) if layout == "column_major" else reversed(range(x.dim()))
        gap = {"row_gaps": 16, "odd_row_gaps": 3, "element_gaps": 1}.get(layout, 0)
        strides, span = [0] * x.dim(), 2 if layout == "element_gaps" else 1
        for axis in axes:
            strides[axis] = span
            span = span * max(x.shape[axis], 1) + gap
        offset = 1024 + {"offset": 16, "misaligned": 1}.get(layout, 0)
        self._view = (x.shape, strides, offset)
        memory = torch.full(((offset + span + 1024) * x.element_size(),), 255, dtype=torch.uint8, device=x.device)
        self._memory = memory.view(bits(x).dtype)
        self.tensor = self._memory.as_strided(*self._view).copy_(bits(x)).view(x.dtype)
        self._before = self._memory.clone()

    def assert_intact(self):
        """Nothing outside the tensor was written."""
        expected = self._before.clone()
        expected.as_strided(*self._view).copy_(bits(self.tensor))
        assert_same(self._memory, expected)

    def assert_unchanged(self):
        assert_same(self._memory, self._before)


def strided(x, layout):
    """A copy of x in one of LAYOUTS."""
    return Guarded(x, layout).tensor
