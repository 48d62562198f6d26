"""Times vLLM engines. Each has a process of its own, which starts it and then waits for its turn."""

import multiprocessing
import os
import random
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from aiter_go._bench.random_models import randomize
from aiter_go._checkpoints.files import INDEX

BATCHES = (1, 16, 64)
COLUMNS = (*(f"batch {batch}" for batch in BATCHES), "prefill")


class Load(NamedTuple):
    """Sizes in tokens."""

    short_prompt: int = 16
    generated: int = 128
    long_prompt: int = 2048
    long_prompts: int = 4
    repeats: int = 3


class Engine:
    """Call `start`, `wait` and `measure` in turn. An engine that has failed raises RuntimeError."""

    def __init__(self, folder: Path, quantization: str | None, load: Load, options: dict[str, Any], log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.log, (self._pipe, theirs) = log, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, quantization, load, options, log))
        self._process.start()
        theirs.close()

    def start(self) -> None:
        self._exchange(self._pipe.send, "start")

    def wait(self) -> dict[str, int]:
        """How many quantized layers each of vLLM's methods or kernels serves."""
        return self._exchange(self._pipe.recv)

    def measure(self) -> dict[str, float]:
        """Tokens a second, by COLUMNS."""
        self._exchange(self._pipe.send, "measure")
        return self._exchange(self._pipe.recv)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _exchange(self, call: Any, *args: Any) -> Any:
        try:
            return call(*args)
        except (EOFError, OSError):
            self._process.join()
            last_lines = self.log.read_text(errors="replace").splitlines()[-20:]
            raise RuntimeError("\n".join(last_lines)) from None


def _serve(
    pipe: Connection, folder: Path, quantization: str | None, load: Load, options: dict[str, Any], log: Path
) -> None:
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    pipe.recv()
    defaults = {
        "skip_tokenizer_init": True,
        "max_model_len": load.long_prompt + load.generated,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": load.long_prompts * load.long_prompt,
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        # Enough for any of the shapes. With the cache's size given, the fraction is only a demand for free memory.
        "kv_cache_memory_bytes": 5 << 28,
        "gpu_memory_utilization": 0.02,
    }
    if (folder / INDEX).exists():
        llm = LLM(str(folder), quantization=quantization, **defaults | options)
    else:
        llm = LLM(str(folder), load_format="dummy", **defaults | options)
        llm.apply_model(randomize)
    _speeds(llm, load._replace(generated=4, repeats=1))
    pipe.send(llm.apply_model(_methods)[0])
    pipe.recv()
    pipe.send(_speeds(llm, load))
    pipe.recv()  # freeing its memory would disturb the next engine's turn


def _speeds(llm: Any, load: Load) -> dict[str, float]:
    from vllm import SamplingParams

    vocabulary, chance = range(llm.llm_engine.model_config.get_vocab_size()), random.Random(0)

    def seconds(batch: int, prompt: int, generated: int) -> float:
        prompts = [{"prompt_token_ids": chance.choices(vocabulary, k=prompt)} for _ in range(batch)]
        greedy = SamplingParams(max_tokens=generated, temperature=0, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    def best(*sizes: int) -> float:
        return min(seconds(*sizes) for _ in range(load.repeats))

    decoding = [batch * load.generated / best(batch, load.short_prompt, load.generated) for batch in BATCHES]
    prefill = load.long_prompts * load.long_prompt / best(load.long_prompts, load.long_prompt, 1)
    return dict(zip(COLUMNS, [*decoding, prefill], strict=True))


def _methods(model: Any) -> dict[str, int]:
    found: Counter[str] = Counter()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if method is not None and (hasattr(module, "input_size") or hasattr(module, "moe_config")):
            holder = getattr(module, "scheme", method)
            kernel = getattr(holder, "experts_cls", None) or type(getattr(holder, "kernel", holder))
            found[kernel.__name__] += 1
    return {name: count for name, count in found.items() if not name.startswith("Unquantized")}
