"""Measures the CPU time and the memory of loading, as a model grows tenfold: `python tests/support/loading_cost.py`.

The models are Qwen3-MoE with FP8 attention beside NVFP4 experts, and the same with GPTQ in act-order throughout.
"""

import copy
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import aiter_go
import published

SIZES = {
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "head_dim": 128,
    "vocab_size": 1024,
}
GPTQ = partial(published.gptq, group=128, act_order=1)
LAYOUTS = {
    "nvfp4+fp8": (published.MODELOPT, partial(published.fp8, block=(128, 128)), published.modelopt),
    "gptq": (published.gptq_config(128, act_order=1), GPTQ, GPTQ),
}


def write(folder, layout, blocks, experts):
    """All layers of a shape have the same weights."""
    settings, attention, expert = LAYOUTS[layout]
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=blocks, num_experts=experts, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items() if ".experts." not in key}
    for block in range(blocks):
        for index in range(experts):
            for leaf, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
                shapes[f"model.layers.{block}.mlp.experts.{index}.{leaf}_proj.weight"] = shape
    made, tensors = {}, {}
    for key, shape in shapes.items():
        if not key.endswith("_proj.weight"):
            tensors[key] = torch.randn(shape).bfloat16() / 10
            continue
        packer = expert if ".experts." in key else attention
        if (packer, shape) not in made:
            made[packer, shape] = {suffix: x.contiguous() for suffix, x in packer(torch.randn(shape) / 10)[0].items()}
        tensors |= {key.removesuffix("weight") + suffix: x for suffix, x in copy.deepcopy(made[packer, shape]).items()}
    config.architectures, config.quantization_config = [type(model).__name__], settings
    config.save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"))


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(folder, warm_up):
    """Seconds, and the bytes of the model and of the peak beyond it."""
    aiter_go.from_pretrained(warm_up, verbose=False)
    before, start = resident("VmRSS"), time.process_time()
    model = aiter_go.from_pretrained(folder, verbose=False)
    seconds, size = time.process_time() - start, sum(tensor.nbytes for tensor in model.state_dict().values())
    return seconds, size, resident("VmHWM") - before - size


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    for layout in LAYOUTS:
        for blocks, experts in ((4, 16), (40, 16), (4, 160), (40, 160)):
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as warm_up:
                write(warm_up, layout, 1, 8)
                in_new_process(write, folder, layout, blocks, experts)
                seconds, size, extra = in_new_process(measure, folder, warm_up)
            memory = f"{size / 1e6:.0f} MB + {extra / 1e6:.0f} MB"
            print(
                f"{layout}, {blocks} blocks of {experts} experts: {seconds:.2f} s, {memory}",
                flush=True,
            )
