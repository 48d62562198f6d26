"""vLLM's own loaders, without the plug-in, put the experts that we save in their places. No kernel of theirs runs."""

import importlib

import engines
import pytest
import torch
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.model_loader import base_loader

import aiter_go
from aiter_go._nn.stacked import StackedExperts

pytestmark = pytest.mark.skipif(engines.ON_GPU, reason="the loaders are the same on a CPU")

CHANGES = {
    "mixtral": {},
    "qwen3_moe": {},
    "llama4_text": {},
    "nemotron_h": {},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "head_dim": 16, "num_key_value_heads": 4},
}
METHODS = {
    "compressed-tensors": "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4",
    "modelopt": "modelopt",
}


class Loaded(BaseException):
    """Carries the model out of the engine's start."""


def load(folder, layout, monkeypatch):
    def stop(model, *_, **__):
        raise Loaded(model)

    method = importlib.import_module(f"vllm.model_executor.layers.quantization.{METHODS[layout]}")
    monkeypatch.setattr(method, "select_nvfp4_moe_backend", lambda *_, **__: (NvFp4MoeBackend.MARLIN, None))
    monkeypatch.setattr(base_loader, "process_weights_after_loading", stop)
    try:
        with engines.engine(folder, quantization=None, dtype="bfloat16"):
            pytest.fail("the engine did not stop")
    except Loaded as loaded:
        return loaded.args[0]
    except NotImplementedError as error:  # 0.26 has neither latent attention nor ungated experts on a CPU
        pytest.skip(str(error))


def decode(held, product, expert):
    own = {name.removeprefix(f"{product}_"): x[expert] for name, x in held.items() if name.startswith(product)}
    if "weight_packed" in own:
        own |= {"weight": own["weight_packed"], "weight_scale_2": 1 / own["weight_global_scale"]}
    (overall,) = own["weight_scale_2"].unique()  # vLLM keeps only the gate's
    return aiter_go.dequantize_nvfp4(own["weight"], own["weight_scale"], overall, torch.float32)


@pytest.mark.parametrize("layout", METHODS)
@pytest.mark.parametrize("kind", CHANGES)
def test_their_loader_finds_our_experts(kind, layout, tmp_path, monkeypatch):
    model = engines.model(kind, **CHANGES[kind])
    dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    aiter_go.save_pretrained(
        aiter_go.quantize_model(model, "nvfp4", skip=dense, verbose=False), tmp_path, layout=layout
    )
    ours = [module.apart(False) for module in model.modules() if isinstance(module, StackedExperts)]
    modules = load(tmp_path, layout, monkeypatch).modules()
    theirs = [{name: x.data for name, x in each.named_parameters(recurse=False)} for each in modules]
    assert ours
    for experts, held in zip(ours, [each for each in theirs if "w2_weight_scale" in each], strict=True):
        for index, product in enumerate(("w13", "w2")):
            for expert in range(len(experts)):
                want = torch.cat([layer.dequantize(torch.float32) for layer in experts.layers(index, expert)])
                torch.testing.assert_close(decode(held, product, expert), want)
