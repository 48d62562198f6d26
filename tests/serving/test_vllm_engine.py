"""The plug-in under vLLM's options, and what it refuses."""

import json

import engines
import pytest
import torch
import vllm
from engines import check, engine, reference, sample, save
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

import tiny
from aiter_go import _invariance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tmp_path_factory.mktemp("mxfp4"), "mxfp4")


def in_mlp(llm, function):
    (result,) = llm.apply_model(lambda model: function(model.model.layers[0].mlp))
    return result


def test_precision_and_the_gate_reach_the_product(folder):
    precision = "fp8" if engines.ON_GPU else "int8"
    with engine(folder, additional_config={"aiter_go": {"precision": precision}}) as llm:
        product = in_mlp(llm, lambda mlp: mlp.gate_up_proj.products[0])
        assert (product.function, product.layout.precision) == ("silu", precision)
        check(sample(llm), reference(folder), tolerance=0.15)


def test_a_gate_is_not_moved_past_other_work():
    from aiter_go._integrations.vllm.gating import _is_a_chain

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up_proj, self.act, self.down_proj = (torch.nn.Identity() for _ in range(3))

        def forward(self, x):
            return self.down_proj(self.act(self.gate_up_proj(x)))

    class Scaled(Plain):
        def forward(self, x):
            return self.down_proj(self.act(self.gate_up_proj(x).mul_(2)))

    assert _is_a_chain(Plain(), "act")
    assert not _is_a_chain(scaled := Scaled(), "act") and scaled(torch.ones(())) == 2


def test_an_adapter(folder, tmp_path):
    """On the gate, so that the activation must wait for it."""
    name, a, b = "model.layers.0.mlp.gate_proj", torch.randn(8, 256) / 8, torch.randn(256, 8) / 8
    tensors = {f"base_model.model.{name}.lora_{side}.weight": x for side, x in (("A", a), ("B", b))}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["gate_proj"]})
    )
    expected = reference(folder)
    expected.get_submodule(name).register_forward_hook(lambda _, inputs, y: y + inputs[0] @ a.T @ b.T)
    with engine(folder, enable_lora=True, max_lora_rank=8) as llm:
        check(sample(llm, lora_request=LoRARequest("adapter", 1, str(tmp_path))), expected)


def test_adapters_over_experts_stop_the_start(tmp_path):
    with (
        pytest.raises(ValueError, match="--enable-lora"),
        engine(save(tmp_path, "mxfp4", "qwen3_moe"), enable_lora=True),
    ):
        pass


def test_batch_invariance(folder, monkeypatch, request):
    def rows_differ(mlp):
        x = torch.randn(32, 256).to(mlp.down_proj.weight)
        return not torch.equal(mlp(x), torch.cat([mlp(row[None]) for row in x]))

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine(folder, enforce_eager=True) as llm:
        assert _invariance.is_on()
        request.addfinalizer(lambda: _invariance.hold(-1))
        assert not in_mlp(llm, rows_differ)


@pytest.mark.cuda
def test_a_router_that_inductor_would_pad(tmp_path):
    engines.save(tmp_path, "awq", "mixtral", num_local_experts=4, num_experts_per_tok=4)
    engines.serves(tmp_path, engines.MIXTURE, compilation_config={"inductor_compile_config": {"force_shape_pad": True}})


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "format"), [("llama", "awq"), ("qwen3_moe", "mxfp4")])
def test_no_request_waits_for_a_kernel(kind, format, tmp_path, monkeypatch):
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 64 << 20}
    with engine(save(tmp_path, format, kind, max_position_embeddings=1024), enforce_eager=True, **sizes) as llm:
        monkeypatch.setenv("AITER_GO_DUMP_DIR", str(tmp_path / "kernels"))
        for length in (1, 2, 3, 7, 12, 20, 40, 70, 130, 200, 300, 600, 1000):
            one = vllm.SamplingParams(max_tokens=1, detokenize=False)
            llm.generate({"prompt_token_ids": torch.randint(96, [length]).tolist()}, one, use_tqdm=False)
    assert not list(tmp_path.glob("kernels/*.cubin"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"additional_config": {"aiter_go": {"fromat": "awq"}}}, "has {'fromat': 'awq'} for aiter_go"),
        ({"additional_config": {"aiter_go": {"precision": "fp6"}}}, "precision is 'fp6'"),
        ({"additional_config": {"aiter_go": {"format": "awq"}}}, "quantized already: expected no format"),
        ({"load_format": "dummy"}, "--load-format is dummy"),
        ({"cpu_offload_gb": 1}, "cannot offload"),
    ],
)
def test_a_bad_option_stops_the_start(folder, options, message):
    with pytest.raises(ValueError, match=message), engine(folder, **options):
        pass


def test_an_unknown_format_stops_the_start(tmp_path):
    with tiny.editing(save(tmp_path, "awq") / "config.json") as config:
        config["quantization_config"]["bits"] = 3
    with pytest.raises(ValueError, match="bits"), engine(tmp_path):
        pass


def test_another_version_of_vllm_stops_the_start(folder, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.25.1")
    with pytest.raises(ValueError, match=r"version is 0\.25\.1"), engine(folder):
        pass
