"""Prints a causal language model's size, perplexity and CPU speed in floats and in each 4-bit format.

python examples/evaluate_model.py openai-community/gpt2 "$(go env GOROOT)/src/testdata/Isaac.Newton-Opticks.txt"
"""

import argparse
import math
import time
from pathlib import Path

import torch
import transformers

import aiter_go

WINDOW, NEW_TOKENS, TRIES = 512, 48, 3
FORMATS = ["fp32", "bf16", "mxfp4", "nvfp4", "awq", "mxfp4-w4a4", "nvfp4-w4a4"]


def load(name: str, format: str) -> transformers.PreTrainedModel:
    if dtype := {"fp32": torch.float32, "bf16": torch.bfloat16}.get(format):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    format, _, activations = format.partition("-")
    return aiter_go.from_pretrained(name, format, activations=bool(activations), dtype=torch.bfloat16, verbose=False)


def tokens_per_second(model: transformers.PreTrainedModel, prompt: torch.Tensor) -> float:
    """The best of some runs of greedy `generate`."""
    options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    best = math.inf
    for _ in range(TRIES):
        start = time.perf_counter()
        model.generate(prompt, do_sample=False, **options)
        best = min(best, time.perf_counter() - start)
    return NEW_TOKENS / best


@torch.no_grad()
def perplexity(model: transformers.PreTrainedModel, windows: torch.Tensor) -> float:
    """With fp32 activations, so that only the format is measured."""
    model.float()
    return math.exp(sum(model(ids[None], labels=ids[None]).loss.item() for ids in windows) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens; 0 leaves perplexity out")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    text = " ".join(args.text.read_text("utf-8-sig").split())  # without the file's line breaks
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    if len(tokens) < args.windows * WINDOW:
        parser.error(f"{args.text} has {len(tokens)} tokens, expected {args.windows * WINDOW}")
    print("format       weights, MB  packed layers / bf16  tokens/s  perplexity")
    for format in args.formats:
        model = load(args.model, format)
        layers = [layer for layer in model.modules() if isinstance(layer, aiter_go.QuantizedLinear)]
        packed = sum(tensor.nbytes for layer in layers for tensor in layer.buffers())
        ratio = packed / sum(2 * layer.weight.numel() for layer in layers) if layers else math.nan
        size = packed + sum(parameter.nbytes for parameter in model.parameters())
        speed = tokens_per_second(model, tokens[None, :4])
        score = perplexity(model, tokens[: args.windows * WINDOW].view(-1, WINDOW)) if args.windows else math.nan
        print(f"{format:<12}{size / 1e6:>12.1f}{ratio:>22.3f}{speed:>10.1f}{score:>12.2f}", flush=True)


if __name__ == "__main__":
    main()
