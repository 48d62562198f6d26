"""The named sets of shapes, and how the command line's words become cases."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from aiter_go._bench import mixtures, model, operations
from aiter_go._bench.cases import Case
from aiter_go._bench.experts import ExpertLayer
from aiter_go._bench.latency import FirstCall, HostTime, OneColdCall
from aiter_go._bench.products import Product
from aiter_go._bench.streams import QUANTIZERS, AwqDequantize, Gemv, Quantizer

Shape = tuple[int, ...]

CONTEST = ((4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536))
DECODE = ((1, 8192, 8192), (16, 28672, 8192), (64, 8192, 28672))
PREFILL = ((1024, 8192, 8192), (4096, 4096, 4096), (8192, 8192, 8192))
# N and K of Llama 3 8B (three), Qwen2.5 7B, Llama 2 13B and Llama 3 70B.
LAYERS = ((6144, 4096), (28672, 4096), (4096, 14336), (3584, 18944), (15360, 5120), (10240, 8192))
LAYERS_M = (1, 8, 32, 64, 128, 512, 2048, 8192)
SWEEP_LAYERS = ((4096, 14336), (8192, 8192), (28672, 4096))
# One past a power of two is where a tiling wastes most.
SWEEP_M = (1, 2, 4, 8, 9, 16, 17, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
GEMV = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))
AWQ_DEQUANTIZE = ((4096, 4096), (4096, 14336), (8192, 28672))
QUANTIZE = (4096, 8192)
FIRST_CALL = (CONTEST[0], CONTEST[1], CONTEST[5], PREFILL[1])
CPU_DECODE, CPU_QUANTIZE = (1, 12288, 8192), (4096, 4096)
CPU_BATCHES = ((16, 4096, 4096), (512, 4096, 4096))
MIXTURES = {
    "gpt-oss": mixtures.Sizes(32, 4, 2880, 2880),  # gpt-oss-20b
    "qwen3": mixtures.Sizes(128, 8, 2048, 768),  # Qwen3-30B-A3B
    "deepseek": mixtures.Sizes(256, 8, 7168, 256),  # one of eight ranks of DeepSeek-R1
    "mixtral": mixtures.Sizes(8, 2, 4096, 14336),  # Mixtral 8x7B
}
MIXTURES_M = (1, 16, 128, 1024, 4096)
MIXTURES_CONTEST = (
    *((m, experts, 9, 7168, inner) for experts, inner in ((257, 256), (33, 512)) for m in (16, 128, 512)),
    (512, 33, 9, 7168, 2048),
)

SETS = {
    "demo": "one product, fused and as aiter scripts call it",
    "contest": "the six shapes of GPU MODE's MXFP4 contest",
    "contest-eager": "the same by the contest's method: one eager call between two events, after flushing L2",
    "decode": "large weights, M up to 64",
    "prefill": "large weights, M from 1024",
    "sustained": "the same, each side alone until the card's clock has settled",
    "layers": "six layers of 7B to 70B models at eight M",
    "sweep": "three layers at M from 1 to 8192, for --plot",
    "experts": "four models' layers of experts, with uniform routing",
    "experts-skewed": "the same, with a few experts far busier than the rest",
    "experts-contest": "the seven shapes of GPU MODE's MXFP4 MoE contest, against only reading their weights",
    "quantize": "the quantizers, against a copy of as many bytes",
    "gemv": "nvfp4_gemv, against only reading its matrix",
    "awq-dequantize": "awq_dequantize, against fill_ of its result",
    "host": "host time of eager calls in a tight loop",
    "host-gaps": "the same with pauses between calls",
    "first-call": "first calls with an empty kernel cache",
    "cpu": "each format at M = 1, 16 and 512, and quantize",
    "model": "generate after optimize, on Llama 3 8B's shape with random weights",
    "model-gpt-oss": "the same on gpt-oss-20b's shape",
    "model-qwen3-moe": "the same on Qwen3-30B-A3B's shape",
    "model-toy": "the same on a tiny model, to try it",
}
_OWN_OPS = {"quantize": QUANTIZERS, "gemv": ("nvfp4_gemv",), "awq-dequantize": ("awq_dequantize",)}
_DEFAULT_OPS = {**_OWN_OPS, "demo": ("fused", "a4w4"), "cpu": ("fused", "mxfp4", "nvfp4", "awq")}
_DEFAULT_OPS |= dict.fromkeys(model.SETS, ("mxfp4",))
_ROUTINGS = {"experts": "uniform", "experts-skewed": "skewed", "experts-contest": "shared"}
_DEFAULT_OPS |= dict.fromkeys(("experts", "experts-skewed"), ("mxfp4", "nvfp4", "awq"))


@dataclass(frozen=True)
class Selection:
    """The options that apply to every set. An empty one leaves the choice to the set."""

    device: torch.device
    ops: Sequence[str] = ()
    dtype: str | None = None
    ms: Sequence[int] = ()
    layers: Sequence[Shape] = ()
    mixtures: Sequence[Shape] = ()

    def cases(self, word: str) -> list[tuple[str, Case]]:
        """Each case of "SET", "M,N,K", or either followed by ":OP,OP", with its set's name."""
        name, _, listed = word.partition(":")
        if name not in SETS and not re.fullmatch(r"([1-9]\d*,){2}[1-9]\d*", name):
            raise ValueError(f"{name!r} is neither M,N,K (three positive integers) nor a set: {', '.join(SETS)}")
        default = _DEFAULT_OPS.get(name, ("fused",))
        ops = listed.split(",") if listed else default if name in _OWN_OPS else self.ops or default
        known = model.OPS if name in model.SETS else _OWN_OPS.get(name, operations.NAMES)
        if name in _ROUTINGS:
            known = tuple(mixtures.OPERATIONS)
        for op in ops:
            if op not in known:
                raise ValueError(f"{op!r} is not an operation of {name}: {', '.join(known)}")
        return [(name if name in SETS else "shapes", case) for op in ops for case in self._cases(name, op)]

    def _cases(self, name: str, op: str) -> Iterator[Case]:
        where = self.device, self.dtype or ("fp16" if name == "awq-dequantize" else "bf16")
        match name:
            case "layers" | "sweep":
                layers, ms = (LAYERS, LAYERS_M) if name == "layers" else (SWEEP_LAYERS, SWEEP_M)
                for layer in self.layers or layers:
                    yield from (Product(op, (m, *layer), *where, with_read=name == "sweep") for m in self.ms or ms)
            case "experts" | "experts-skewed":
                tokens = self.ms or (MIXTURES_M if self.device.type == "cuda" else (1,))
                for sizes in self.mixtures or MIXTURES.values():
                    yield from (ExpertLayer(op, (m, *sizes), *where, _ROUTINGS[name]) for m in tokens)
            case "experts-contest":
                for shape in MIXTURES_CONTEST:
                    yield ExpertLayer(op, shape, *where, _ROUTINGS[name], against_reading=True)
            case "sustained":
                yield from (Product(op, shape, *where, sustained=True) for shape in PREFILL)
            case "quantize":
                yield Quantizer(op, QUANTIZE, *where)
            case "gemv":
                yield from (Gemv(op, shape, self.device, "fp16") for shape in GEMV)
            case "awq-dequantize":
                yield from (AwqDequantize(op, shape, *where) for shape in AWQ_DEQUANTIZE)
            case "host" | "host-gaps":
                yield from (HostTime(op, shape, *where, gaps=name == "host-gaps") for shape in CONTEST[:2])
            case "contest-eager":
                if self.device.type != "cuda":
                    raise ValueError("contest-eager is timed by a GPU's events, and has no form for a CPU")
                yield from (OneColdCall(op, shape, *where) for shape in CONTEST)
            case "first-call":
                yield from (FirstCall(op, shape, *where, FIRST_CALL) for shape in FIRST_CALL)
            case _ if name in model.SETS:
                texts = model.shapes(name, tuple(self.ms))
                yield from (model.Generation(op, shape, *where, name, texts) for shape in texts)
            case "cpu":
                yield Product(op, CPU_DECODE, *where, with_read=True)
                if op == "fused":
                    yield Product(op, CONTEST[5], *where)
                    yield Quantizer("quantize", CPU_QUANTIZE, *where)
                else:
                    yield from (Product(op, shape, *where) for shape in CPU_BATCHES)
            case _:
                shapes = {"demo": CONTEST[1:2], "contest": CONTEST, "decode": DECODE, "prefill": PREFILL}
                yield from (Product(op, shape, *where) for shape in shapes.get(name) or [parse_integers(name)])


def parse_integers(text: str) -> Shape:
    return tuple(map(int, text.split(",")))
