"""Models whose code in vLLM does more to their weights than Llama's."""

import pytest
import torch
import transformers
from engines import EXPERTS, LINEAR, check, engine, methods, reference, sample

import aiter_go

COMMON = {"vocab_size": 32, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "initializer_range": 0.05}
COMMON |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
HEADS = {"num_key_value_heads": 2, "head_dim": 64}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "scoring_func": "sigmoid"}
LLAMA4 = {"num_local_experts": 8, "attention_chunk_size": None, "attn_temperature_tuning": False}
LATENT = {"q_lora_rank": 64, "topk_method": "noaux_tc", "num_attention_heads": 16, "num_key_value_heads": 16}
# Each with a layer that must be ours.
MODELS = {
    "gpt2": ({"activation_function": "gelu"}, "c_attn"),  # transposed
    "gpt_neox": ({}, "query_key_value"),  # q, k and v alternate by head
    "phi3": ({}, "gate_up_proj"),  # joined in the file
    "gemma3_text": (HEADS, "gate_up_proj"),  # another gate
    "llama4_text": (HEADS | LLAMA4, "routed_experts"),  # permuted q and k; experts that weigh their input
    "glm4_moe": (HEADS | ROUTED, "routed_experts"),  # shared experts
    "deepseek_v3": (LATENT | ROUTED, "kv_b_proj"),  # latent attention takes that layer apart
}


@pytest.mark.parametrize("kind", [*list(MODELS)[:-1], pytest.param("deepseek_v3", marks=pytest.mark.cuda)])
def test_architectures(kind, tmp_path):
    sizes, layer = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **COMMON | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    aiter_go.save_pretrained(aiter_go.quantize_model(model, "nvfp4", verbose=False), tmp_path)
    with engine(tmp_path, dtype="bfloat16") as llm:
        assert methods(llm)[0][layer] in (LINEAR, EXPERTS)
        expected = reference(tmp_path)
        expected.config.attention_chunk_size = 64  # the whole text; transformers 5.17 wants one for Llama 4
        check(sample(llm), expected, tolerance=0.03)
