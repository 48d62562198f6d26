"""The list of formats, and the choices that go with one."""

from dataclasses import dataclass

from aiter_go._formats.awq import AWQ
from aiter_go._formats.base import Format, Shapes
from aiter_go._formats.mxfp4 import MXFP4
from aiter_go._formats.nvfp4 import NVFP4

FORMATS: dict[str, Format] = {format.name: format for format in (MXFP4(), NVFP4(), AWQ())}
DEFAULT_FORMAT = "nvfp4"  # the closest to the float model: see docs/quantizing.md


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        *others, last = map(repr, FORMATS)
        raise ValueError(f"format is {name!r}, expected {', '.join(others)} or {last}")
    return FORMATS[name]


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized. `group_size` counts only for a format without a block of its own."""

    format: str
    activations: bool = False
    group_size: int = 128

    def __post_init__(self) -> None:
        spec = find_format(self.format)
        if not isinstance(self.activations, bool):
            raise TypeError(f"activations is {self.activations!r}, expected True or False")
        if self.activations and not spec.quantizes_activations:
            able = " or ".join(repr(name) for name, each in FORMATS.items() if each.quantizes_activations)
            name = self.format.upper()
            raise ValueError(f"activations is True, but {name} quantizes weights only: expected format {able}")
        if type(self.group_size) is not int or self.group_size < 1:
            raise ValueError(f"group_size is {self.group_size!r}, expected a positive int")
        if spec.block is not None:
            object.__setattr__(self, "group_size", spec.block)

    def __str__(self) -> str:
        return self.format + " W4A4" * self.activations + f", groups of {self.block}" * (self.spec.block is None)

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def block(self) -> int:
        """How many weights of a row share a scale."""
        return self.group_size

    @property
    def needs_input_scale(self) -> bool:
        return self.activations and self.spec.calibrated

    def shapes(self, n: int, k: int) -> Shapes:
        """The shape and the possible dtypes of each tensor of `Packed`, for weights [n, k]."""
        return self.spec.shapes(n, k, self.block)

    def fits(self, n: int, k: int) -> bool:
        """Whether weights [n, k] are whole blocks and words, as checkpoints need."""
        return k % self.block == 0 and n % self.spec.word == 0
