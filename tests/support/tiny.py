"""Tiny transformers models, and ways to look into and damage their checkpoints."""

import contextlib
import hashlib
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import aiter_go
from aiter_go._nn import mixtures

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6, 5]])

_SPECIAL = {"vocab_size": 32, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.1}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
_LATENT |= {"head_dim": 16, "num_key_value_heads": 2}
_CONFIGS = {
    "llama": _SIZES | {"attention_bias": True},
    "qwen3": _SIZES,
    "gpt2": {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "falcon": {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
    "gpt_oss": _SIZES | _EXPERTS | {"intermediate_size": 32},
    "mixtral": _SIZES | _EXPERTS | {"intermediate_size": 32},
    "qwen3_moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": _SIZES | _ROUTED | _LATENT | {"first_k_dense_replace": 0},
    "llama4_text": _SIZES | _EXPERTS | {"intermediate_size": 32, "intermediate_size_mlp": 64},
    "nemotron_h": _SIZES
    | _ROUTED
    | {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "moe_shared_expert_intermediate_size": 32},
}


def model(kind="llama", dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(kind, **_SPECIAL | _CONFIGS[kind] | changes)
    result = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    result.config.architectures = [type(result).__name__]
    for name, parameter in result.named_parameters():
        if name.endswith("bias") or (parameter.dim() > 1 and not parameter.any()):  # some routers start at zero
            torch.nn.init.normal_(parameter, std=0.1)
    return result


def tokenizer():
    """One token for each of the words w0 to w31."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits[0].float().cpu()


def distance(got, want):
    return ((got - want).norm() / want.norm()).item()


def packed_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, aiter_go.QuantizedLinear)}


def decoded(model):
    with mixtures.apart(model):
        return {name: layer.dequantize().cpu() for name, layer in packed_layers(model).items()}


def digest(weights):
    """Of {layer: weight}. Adding zero drops the sign of a zero, on which the makers differ."""
    parts = (name.encode() + (weights[name].float() + 0).contiguous().numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@contextlib.contextmanager
def editing(file):
    """Yields the content of a JSON or safetensors file as a dict, and writes it back."""
    if file.suffix == ".json":
        content = json.loads(file.read_text())
        yield content
        file.write_text(json.dumps(content))
    else:
        content = {name: tensor.clone() for name, tensor in load_file(file).items()}
        yield content
        file.unlink()
        save_file(content, file, {"format": "pt"})
