"""Times transformers' `generate` on the CPU, for Llama 3.2 1B's shape with random weights and a packed output layer.

    python examples/decode_on_cpu.py [FORMAT ...]

Each figure is the median of 80 greedy tokens, 8 at a time after a prompt of 16. The models take turns, so that a busy
machine slows them all.
"""

import argparse
import copy
import itertools
import statistics
import time
from typing import Any

import torch
import transformers

import aiter_go

PROMPT, TOKENS, TURNS = 16, 8, 10


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def build() -> Any:
    sizes = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.AutoConfig.for_model("llama", **sizes, **heads, tie_word_embeddings=True, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def token_seconds(model: Any) -> list[float]:
    clock, prompt = Clock(), torch.randint(model.config.vocab_size, (1, PROMPT))
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS + 1, streamer=clock)
    return [end - start for start, end in itertools.pairwise(clock.times[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["mxfp4"])
    formats, dense = parser.parse_args().formats, build()
    for name in formats:
        packed = aiter_go.quantize_model(copy.deepcopy(dense), name, head=True, verbose=False)
        models = {"bf16": dense}
        for precision in ("exact", "int8"):
            aiter_go.set_precision(packed, precision)
            models[f"{name}, {precision}"] = copy.deepcopy(packed)
            models[f"{name}, {precision}, after optimize"] = aiter_go.optimize(copy.deepcopy(packed))
        seconds: dict[str, list[float]] = {label: [] for label in models}
        for _, (label, model) in itertools.product(range(TURNS), models.items()):
            seconds[label] += token_seconds(model)
        rates = {label: 1 / statistics.median(each) for label, each in seconds.items()}
        for label, rate in rates.items():
            print(f"{label}: {rate:.1f} tokens/s, {rate / rates['bf16']:.2f}x", flush=True)


if __name__ == "__main__":
    main()
