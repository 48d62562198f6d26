"""Starts real vLLM engines on tiny models, and compares their log-probabilities with those of transformers."""

import contextlib
import gc

import torch
import vllm
from vllm.compilation import monitor
from vllm.model_executor.models import registry

import aiter_go
import tiny

# vLLM would start a process to import each model's class, which takes longer than the test.
registry._run_in_subprocess = lambda function: function()

ON_GPU = torch.cuda.is_available()
# The second is longer than a step, so that it is prefilled in chunks.
PROMPTS = [[3, 1, 4, 15, 9], [(7 * i * i + 3 * i) % 31 + 1 for i in range(41)]]
GENERATED = 4
OPTIONS = {
    "dtype": "bfloat16" if ON_GPU else "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
    "enforce_eager": not ON_GPU,
}
# Rounding to 4 bits moves a tiny model's logits by 0.1 and more.
TOLERANCE = 0.03 if ON_GPU else 0.005


LINEAR, EXPERTS = "AiterGoLinearMethod", "AiterGoMoEMethod"
ATTENTION = dict.fromkeys(["qkv_proj", "o_proj"], LINEAR)
DENSE = ATTENTION | dict.fromkeys(["gate_up_proj", "down_proj"], LINEAR)
MIXTURE = ATTENTION | {"routed_experts": EXPERTS}


def model(kind="llama", **changes):
    """Large enough for shuffled weights and for two ranks."""
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    inner = {"intermediate_size": 256, **({"moe_intermediate_size": 128} if kind == "qwen3_moe" else {})}
    if kind in ("qwen3_moe", "mixtral", "gpt_oss"):
        # Each token uses all, or a near tie in the first router would change every later token.
        inner |= dict.fromkeys(
            ["num_experts" if kind == "qwen3_moe" else "num_local_experts", "num_experts_per_tok"], 8
        )
    common = {"num_hidden_layers": 2, "vocab_size": 96, "initializer_range": 0.04}
    return tiny.model(kind, **common | sizes | inner | changes)


def save(folder, format, kind="llama", layout=None, options=None, **changes):
    quantized = aiter_go.quantize_model(model(kind, **changes), format, verbose=False, **options or {})
    aiter_go.save_pretrained(quantized, folder, layout=layout)
    return folder


@contextlib.contextmanager
def engine(folder, quantization="aiter_go", **options):
    options = OPTIONS | options
    monitor.cudagraph_capturing_enabled = True  # 0.26 leaves it off for the next engine
    gc.freeze()  # vLLM collects garbage five times as it starts, and undoes this as it stops
    # vLLM compiles some functions even in an eager engine, which takes longer than the test.
    torch.compiler.set_stance("force_eager" if options["enforce_eager"] else "default")
    try:
        llm = vllm.LLM(str(folder), quantization=quantization, **options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        vllm.distributed.cleanup_dist_env_and_memory()
        torch.compiler.reset()
        torch.compiler.set_stance("default")


def methods(llm):
    """For each rank, the class of each quantized layer's method, by the last part of the layer's name."""
    return llm.apply_model(_methods)


def _methods(model):
    found = {name.rpartition(".")[2]: getattr(each, "quant_method", None) for name, each in model.named_modules()}
    names = {name: type(method).__name__ for name, method in found.items() if method is not None}
    return {name: kind for name, kind in names.items() if not kind.startswith("Unquantized")}


def sample(llm, **request):
    """For each prompt, its tokens with the generated ones, and the log-probabilities that follow all but the last."""
    vocabulary = range(llm.llm_engine.model_config.get_vocab_size())
    options = {"logprobs": len(vocabulary), "prompt_logprobs": len(vocabulary), "ignore_eos": True, "detokenize": False}
    greedy = vllm.SamplingParams(max_tokens=GENERATED, temperature=0, **options)
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    for result in llm.generate(prompts, greedy, use_tqdm=False, **request):
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        yield tokens, torch.tensor([[step[token].logprob for token in vocabulary] for step in steps])


def reference(folder, format=None, **options):
    return aiter_go.from_pretrained(folder, format, activations=False, dtype="float32", verbose=False, **options)


@torch.no_grad()
def check(samples, reference, tolerance=TOLERANCE):
    errors = []
    for tokens, got in samples:
        want = reference(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].log_softmax(-1)
        errors += ((got - want).std(-1) / want.std(-1)).tolist()
    assert all(error < 1 for error in errors), errors
    # A near tie in a router sends a token to another expert.
    assert sum(error > tolerance for error in errors) <= len(errors) // 10, errors


def serves(folder, layers, expected=None, ranks=1, **options):
    """`layers` is what `methods` must find in each rank."""
    with engine(folder, **options) as llm:
        assert methods(llm) == [layers] * ranks
        check(sample(llm), expected or reference(folder))
