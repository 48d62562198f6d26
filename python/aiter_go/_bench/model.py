"""transformers' `generate` after `optimize`, by the wall clock, against the same model in 16 bits."""

import functools
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch

import aiter_go
from aiter_go._bench import check, random_models, timing
from aiter_go._bench.cases import DTYPES, Case, Measurement

Shape = tuple[int, ...]  # texts in the batch, tokens of each prompt, new tokens of each

OPS = ("mxfp4", "nvfp4", "awq", "fused")
# Fused kernels round less often than eager code, and a model of random weights magnifies that from block to block.
# In W4A4, it moves some activations by a whole code. Unrelated logits would have an error of 1.4.
TOLERANCE, TOLERANCE_W4A4 = 0.2, 1.0
# Random routers magnify it more. There the error may be this many times that of rounding the embeddings otherwise.
NOISE_TIMES = 1.5
JUDGED_TOKENS = 4
SETS = {"model": "llama-3-8b", "model-gpt-oss": "gpt-oss-20b", "model-qwen3-moe": "qwen3-30b-a3b", "model-toy": "toy"}


def shapes(name: str, tokens: tuple[int, ...]) -> tuple[Shape, ...]:
    """Decoding at two batch sizes and a prefill; or for each of `tokens`, decoding if it is 1 and else a prefill."""
    texts, prompt = ((8, 6), 24) if name == "model-toy" else ((128, 96), 2048)
    if tokens:
        return tuple((1, *texts) if count == 1 else (1, count, 1) for count in tokens)
    return (1, *texts), (16, *texts), (1, prompt, 1)


def build(name: str, device: torch.device, dtype: str) -> Any:
    """With random weights, and no token that ends a text."""
    import transformers

    config = random_models.SHAPES[SETS[name]].config(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).eval()


def generate(model: Any, shape: Shape, **options: Any) -> Any:
    prompts = torch.randint(model.config.vocab_size, shape[:2], device=model.device)
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=shape[2], **options)


def microseconds(model: Any, shape: Shape, calls: int = 1) -> float:
    """The median, until the tokens are on the host."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        generate(model, shape).cpu()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


@functools.cache
def _yardsticks(name: str, device: torch.device, dtype: str, all_shapes: tuple[Shape, ...]) -> tuple[Any, int]:
    """The times of every shape and the weights' bytes, taken first: a GPU may not hold both models."""
    _packed.cache_clear()
    model, times = build(name, device, dtype), {}
    for shape in all_shapes:
        generate(model, (*shape[:2], min(shape[2], 2)))
        times[shape] = {f"{dtype} unoptimized": microseconds(model, shape, 1 if shape[2] > 1 else 3)}
    aiter_go.optimize(model)
    for shape in all_shapes:
        generate(model, shape)
        times[shape][dtype] = microseconds(model, shape, 3)
    return times, timing.total_bytes(*model.state_dict().values())


@functools.lru_cache(maxsize=1)
def _packed(name: str, device: torch.device, dtype: str, op: str) -> Any:
    _packed.cache_clear()
    model, w4a4 = build(name, device, dtype), op == "fused"
    return aiter_go.optimize(aiter_go.quantize_model(model, "mxfp4" if w4a4 else op, activations=w4a4, verbose=False))


def release() -> None:
    _packed.cache_clear()
    _yardsticks.cache_clear()


@dataclass(frozen=True)
class Generation(Case):
    name: str
    all_shapes: tuple[Shape, ...]
    axes: str = field(default="batch,in,out", init=False)

    @torch.no_grad()
    def measure(self) -> Measurement:
        times, full = _yardsticks(self.name, self.device, self.dtype, self.all_shapes)
        model, yardsticks = _packed(self.name, self.device, self.dtype, self.op), times[self.shape]
        first, ours = microseconds(model, self.shape), microseconds(model, self.shape, 5)

        batch, prompt, new = self.shape
        tokens, held = batch * (new if new > 1 else prompt), timing.total_bytes(*model.state_dict().values())
        others = ", ".join(f"{name} {1e6 * tokens / us:.0f}" for name, us in yardsticks.items())
        notes = [
            f"{1e6 * tokens / ours:.0f} tokens/s ({others})",
            f"first call {first / 1e6:.1f} s",
            f"weights {held / 1e9:.3g} of {full / 1e9:.3g} GB ({held / full:.1%})",
        ]
        return Measurement(ours, yardsticks, self._judge(model), plan="; ".join(notes))

    def _judge(self, model: Any) -> check.Verdict:
        """The logits of the first new tokens against the model's ordinary forward. Other sets judge the products."""
        count = min(self.shape[2], JUDGED_TOKENS)
        result = generate(model, (*self.shape[:2], count), return_dict_in_generate=True, output_logits=True)
        embedded = model.get_input_embeddings()(result.sequences[:, :-1])
        nudged = embedded * (1 + torch.finfo(embedded.dtype).eps * torch.randn_like(embedded))
        want, near = (model(inputs_embeds=x, logits_to_keep=count).logits for x in (embedded, nudged))
        error, noise = (check.judge_equal(y, want.double()).error for y in (torch.stack(result.logits, 1), near))
        tolerance = TOLERANCE_W4A4 if self.op == "fused" else TOLERANCE
        return check.Verdict(error < min(max(tolerance, NOISE_TIMES * noise), TOLERANCE_W4A4), error)
