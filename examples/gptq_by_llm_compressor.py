"""Quantizes a model with llm-compressor's GPTQ, for the comparison in docs/quantizing.md.

Run it in an environment with `llmcompressor`; it does not need aiter_go. It reads TEXT in the same windows as
`python -m aiter_go quantize --calibration TEXT`, and `python -m aiter_go evaluate` scores what it writes.
"""

import argparse
import time
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {"nvfp4": "NVFP4A16", "awq": "W4A16_ASYM"}
WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("text", metavar="TEXT", type=Path)
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--format", choices=PRESETS, default="nvfp4")
    parser.add_argument("--group-size", type=int, default=64, help="for awq")
    parser.add_argument("--observer", help="what chooses the scales, such as imatrix_mse (default: the preset's)")
    args = parser.parse_args()

    scheme = preset_name_to_scheme(PRESETS[args.format], ["Linear"])
    if args.format == "awq":
        scheme.weights.group_size = args.group_size
    if args.observer:
        scheme.weights.observer = args.observer
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8")).input_ids)
    batches = torch.utils.data.DataLoader([{"input_ids": window} for window in ids.split(WINDOW)])
    start, start_of_work = time.perf_counter(), time.process_time()
    model = AutoModelForCausalLM.from_pretrained(args.model)
    oneshot(model, processor=tokenizer, recipe=recipe, dataset=batches)
    seconds, work = time.perf_counter() - start, time.process_time() - start_of_work
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"Loaded and quantized on {len(ids):,} tokens in {seconds:.0f} s, with {work:.0f} s of processor time")


if __name__ == "__main__":
    main()
