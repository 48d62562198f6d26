"""Tiny decoders of each family that `optimize` serves, and the judge of what they generate."""

import copy
import warnings

import torch
import transformers

import aiter_go

VOCABULARY = 96
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": _WINDOWS | {"query_pre_attn_scalar": 16},
    "phi3": {"partial_rotary_factor": 0.5, "head_dim": 16},
    "mixtral": _EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": _WINDOWS | _EXPERTS | {"max_position_embeddings": 131072},
}


def model(kind="llama", format=None, device="cpu", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | FAMILIES.get(kind, {}) | changes)
    result = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in result.parameters():
        if parameter.dim() == 1:  # norms, biases and sinks, which start as constants
            parameter.data += 0.3 * torch.randn_like(parameter)
    result.to(device)
    return aiter_go.quantize_model(result, format, verbose=False) if format else result


def prompts(device, lengths=(9, 4, 7)):
    """Padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def with_vision(kind, device):
    """Gemma 3 or Qwen3-VL. The last token of the vocabulary stands for a quarter of an image."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
    if kind == "gemma3":
        text, more = _WINDOWS, {"mm_tokens_per_image": 4, "image_token_index": VOCABULARY - 1}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    else:
        text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]}}
        more = {"image_token_id": VOCABULARY - 1}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(kind, text_config=_COMMON | text, vision_config=vision, **more)
    return transformers.AutoModelForImageTextToText.from_config(config).eval().to(device)


def prompts_with_images(kind, device):
    inputs = prompts("cpu", (9, 7))
    inputs["input_ids"].clamp_(max=VOCABULARY - 2)[:, 3:7] = VOCABULARY - 1
    types = (inputs["input_ids"] == VOCABULARY - 1).long()
    if kind == "gemma3":
        inputs |= {"pixel_values": torch.randn(2, 3, 16, 16), "token_type_ids": types}
    else:
        grids = torch.tensor([[1, 4, 4]] * 2)
        inputs |= {"pixel_values": torch.randn(32, 96), "image_grid_thw": grids, "mm_token_type_ids": types}
    return {name: each.to(device) for name, each in inputs.items()}


def generate(model, **options):
    """Fails if the model says that it runs the ordinary way."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "aiter_go.optimize")
        return model.generate(**options)


def pair(model):
    return aiter_go.optimize(copy.deepcopy(model)), model


@torch.no_grad()
def errors(fast, plain, inputs, count):
    """Of each token's logits from `fast`, relative to those of one ordinary pass over the same text."""
    result = generate(fast, **inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = plain(result.sequences[:, :-1], attention_mask=mask, position_ids=positions).logits[:, -count:].float()
    return (torch.stack(result.logits, 1) - want).norm(dim=-1) / want.norm(dim=-1)
