"""`optimize` against the same model as transformers runs it."""

import contextlib
import copy
import gc
import io
import pickle
import threading
import types
import warnings
import weakref

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import aiter_go

transformers = pytest.importorskip("transformers")

import decoders  # noqa: E402
import tiny  # noqa: E402
from aiter_go._integrations.optimize import attention, decoder  # noqa: E402
from decoders import errors, generate, pair, prompts  # noqa: E402

WHOLE = {"return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def short_caches(monkeypatch):
    """So that a few tokens outgrow one."""
    monkeypatch.setattr(decoder, "SHORTEST", 16)
    monkeypatch.setattr(decoder, "HEADROOM", 2)


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("kind", decoders.FAMILIES)
def test_each_family_gives_the_same_logits(kind, device):
    """The text passes the sliding window, comes round its ring and outgrows the first cache."""
    exact = device == "cpu" or kind not in (
        "mixtral",
        "qwen3_moe",
        "gpt_oss",
    )  # float experts are captured in bf16 only
    fast, plain = pair(decoders.model(kind, None, device, torch.float32 if exact else torch.bfloat16))
    found = errors(fast, plain, prompts(device), 26)
    assert found.max() < 1e-4 if exact else found.median() < 0.04


@pytest.mark.parametrize("kind", decoders.FAMILIES)
def test_each_family_in_4_bits(kind, device):
    fast, plain = pair(decoders.model(kind, "nvfp4", device, torch.bfloat16))
    assert errors(fast, plain, prompts(device), 6).median() < 0.04  # a near tie may pick other experts


@pytest.mark.parametrize("format", [None, "mxfp4", "nvfp4", "awq"])
def test_layers_are_joined_without_a_copy_and_saved_as_before(format, device, tmp_path):
    from safetensors.torch import load_file, save_model

    dtype = torch.bfloat16
    fast, plain = pair(decoders.model("qwen2", format, device, dtype, hidden_size=256, num_hidden_layers=1))
    assert errors(fast, plain, prompts(device), 3).max() < 0.04
    attention = fast.model.layers[0].self_attn
    q, k = (layer.codes if format else layer.weight for layer in (attention.q_proj, attention.k_proj))
    assert k.data_ptr() == q.data_ptr() + (q[0].nbytes if format == "awq" else q.nbytes)

    for name, model in {"fast": fast, "plain": plain}.items():
        model.save_pretrained(tmp_path / name)
        save_model(model, tmp_path / name / "state.safetensors")
    for file in ("model.safetensors", "state.safetensors"):
        got, want = (load_file(tmp_path / name / file) for name in ("fast", "plain"))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert (tmp_path / "fast/config.json").read_text() == (tmp_path / "plain/config.json").read_text()


def test_columns_of_joined_awq_layers_leave_the_model_as_whole_tensors(device):
    from safetensors.torch import load, save

    fast, plain = pair(decoders.model("llama", "awq", device, torch.bfloat16, num_hidden_layers=1))
    layer = fast.model.layers[0].self_attn.k_proj
    assert not layer.codes.is_contiguous()
    saved = {name: each.to(device) for name, each in load(save(fast.state_dict())).items()}
    torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0)
    for copied in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in copied.buffers())
        assert torch.equal(copied.dequantize(), layer.dequantize())

    plain.model.layers[0].self_attn.k_proj.scales.mul_(2)
    fast.load_state_dict(plain.state_dict())
    assert errors(fast, plain, prompts(device), 2).max() < 0.04


def test_the_batch_invariant_mode_gets_steps_of_its_own(device):
    fast, inputs = aiter_go.optimize(decoders.model("llama", "mxfp4", device, torch.bfloat16)), prompts(device)
    for mode in (contextlib.nullcontext, aiter_go.batch_invariant, contextlib.nullcontext):
        with mode():
            generate(fast, **inputs, max_new_tokens=2)
    assert len(vars(fast)["_aiter_go_generation"].decoder.steps) == 2


@pytest.mark.parametrize(("cudnn", "slots"), [(True, 1024), (False, 1024), (False, 64)])
def test_attention_over_a_padded_cache(cudnn, slots, device):
    """The scores would overflow fp16 before they are scaled."""
    query, (key, value) = torch.randn(2, 8, 1, 64), torch.randn(2, 2, 2, slots, 64)
    query[..., 0], key[..., 0] = 300, 300
    mask = torch.zeros(2, 1, 1, slots)
    mask[0, ..., :9] = mask[..., -20:] = -torch.inf
    inputs = [each.to(device, torch.float16) for each in (query, key, value, mask)]
    want = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs), scale=0.1, enable_gqa=True)
    module = types.SimpleNamespace(config=types.SimpleNamespace(attention_before="sdpa"))
    with sdpa_kernel([each for each in attention.BACKENDS if cudnn or each != SDPBackend.CUDNN_ATTENTION]):
        got, _ = attention.attend(module, *inputs, scaling=0.1)
    torch.testing.assert_close(got.double(), want.transpose(1, 2), rtol=0, atol=4e-3)


def test_a_change_of_precision_is_seen():
    fast, plain = pair(decoders.model("llama", "mxfp4", hidden_size=256, num_hidden_layers=1))
    inputs = prompts("cpu", [1])
    for precision in ("int8", "exact"):
        for model in (fast, plain):
            aiter_go.set_precision(model, precision)
        assert errors(fast, plain, inputs, 1).max() < 1e-4
        kinds = vars(fast)["_aiter_go_generation"].decoder.reader.model.layers[0].self_attn.q_proj.outputs.product.kind
        assert precision in kinds


@pytest.mark.parametrize("format", ["nvfp4", "awq"])
def test_joined_layers_may_reorder_and_scale_their_input(format, device):
    """Gate and up agree in that, and q, k and v do not."""
    plain = decoders.model("llama", format, device, torch.bfloat16, num_hidden_layers=1)
    block, order, factors = plain.model.layers[0], torch.randperm(64).int(), torch.rand(64).bfloat16() + 0.5
    for layer in (block.mlp.gate_proj, block.mlp.up_proj, block.self_attn.k_proj):
        layer.input_order, layer.input_factors = order.to(device), factors.to(device)
    assert errors(*pair(plain), prompts(device), 2).max() < 0.04


def test_joined_layers_may_differ_in_their_global_scales(device):
    plain = decoders.model("llama", "nvfp4", device, torch.bfloat16)
    fast = aiter_go.optimize(copy.deepcopy(plain))
    for model in (fast, plain):
        model.model.layers[0].self_attn.v_proj.global_scale.mul_(3)
        model.model.layers[1].mlp.up_proj.global_scale.mul_(0.25)
    assert errors(fast, plain, prompts(device), 3).max() < 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "top_k": 20, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(1, 30)), "min_new_tokens": 2, "max_new_tokens": 100_000, "do_sample": True},
        {"max_new_tokens": 1},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_streamers_and_random_numbers(options, device):
    inputs, seen = prompts(device), []
    for model in pair(decoders.model("llama", None, device)):
        torch.manual_seed(1)
        streamer = Streamer()
        tokens = generate(model, **inputs, **{"max_new_tokens": 10} | options, streamer=streamer)
        seen.append((tokens.tolist(), streamer, torch.rand(1, device=device).item()))
    assert seen[0] == seen[1]


def test_stop_strings_and_criteria_of_the_caller(device):
    import tokenizers

    letters = tokenizers.models.BPE({chr(32 + index): index for index in range(decoders.VOCABULARY)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    fast, plain = pair(decoders.model("llama", None, device))
    inputs = prompts(device, [5])
    text = generate(plain, **inputs, max_new_tokens=8)
    options = {"max_new_tokens": 8, "stop_strings": tokenizer.decode(text[0, 8:10]), "tokenizer": tokenizer}
    assert (
        generate(fast, **inputs, **options).tolist() == generate(plain, **inputs, **options).tolist() != text.tolist()
    )

    lengths = []

    def at_nine(tokens, scores):
        lengths.append(tokens.shape[1])
        return torch.tensor([tokens.shape[1] == 9], device=device)

    assert generate(fast, **inputs, max_new_tokens=8, stopping_criteria=[at_nine]).tolist() == text[:, :9].tolist()
    assert lengths == [6, 7, 8, 9]


def test_later_calls_of_other_sizes_and_from_embeddings(device):
    fast, plain = pair(decoders.model("gemma3_text", None, device))
    with torch.inference_mode():
        assert errors(fast, plain, prompts(device, [3]), 3).max() < 1e-4
    for lengths in ([40], [5, 2], [2], [40]):
        assert errors(fast, plain, prompts(device, lengths), 3).max() < 1e-4
    inputs = prompts(device)
    inputs["inputs_embeds"] = plain.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert torch.equal(*(generate(model, **inputs, max_new_tokens=9) for model in (fast, plain)))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_prompts_with_an_image(kind, device):
    fast, plain, inputs = *pair(decoders.with_vision(kind, device)), decoders.prompts_with_images(kind, device)
    options = inputs | WHOLE | {"max_new_tokens": 9, "output_logits": True}
    got, want = (generate(model, **options).logits for model in (fast, plain))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3)


def test_gemmas_published_generation_config(device):
    models, inputs = pair(decoders.model("gemma3_text", None, device)), prompts(device)
    for model in models:
        model.generation_config.cache_implementation = "hybrid"
    assert torch.equal(*(generate(model, **inputs, max_new_tokens=3) for model in models))


def test_a_conversation_keeps_its_cache(device):
    """Each turn ends on a criterion, when a step has been launched in vain."""
    first, results = prompts(device, [9])["input_ids"], []
    for model in pair(decoders.model("gemma3_text", None, device)):
        tokens, cache = first, transformers.DynamicCache(config=model.config)
        for length in (20, 40):
            stop = [lambda tokens, scores, length=length: torch.tensor([tokens.shape[1] == length], device=device)]
            options = {"attention_mask": torch.ones_like(tokens), "stopping_criteria": stop, "max_new_tokens": 50}
            result = generate(model, inputs=tokens, past_key_values=cache, output_scores=True, **options, **WHOLE)
            tokens = torch.cat([result.sequences, first], 1)
        results.append(
            [tokens, result.scores, [(each.keys, each.values, each.get_seq_length()) for each in cache.layers]]
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_changes_to_the_model_are_seen(device):
    peft = pytest.importorskip("peft")
    fast, plain = pair(decoders.model("llama", None, device))
    inputs = prompts(device)
    errors(fast, plain, inputs, 2)
    plain.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    fast.load_state_dict(plain.state_dict())
    assert errors(fast, plain, inputs, 2).max() < 1e-4

    adapted = []
    for model in (fast, plain):
        torch.manual_seed(1)
        aiter_go.quantize_model(model, "mxfp4", verbose=False)
        config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        adapted.append(peft.get_peft_model(model, config).eval())
    assert errors(aiter_go.optimize(adapted[0]), adapted[1], inputs, 3).max() < 1e-4
    with adapted[0].disable_adapter(), adapted[1].disable_adapter():
        assert errors(*adapted, inputs, 3).max() < 1e-4


def test_it_trains_pickles_and_is_freed(device):
    fast, plain = pair(decoders.model("llama", None, device))
    inputs = prompts(device)
    errors(fast, plain, inputs, 2)
    for model in (fast, plain):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert errors(fast, plain, inputs, 2).max() < 1e-4

    file = io.BytesIO()
    torch.save(fast, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is type(fast)
    assert errors(loaded, plain, inputs, 2).max() < 1e-4

    layer = weakref.ref(fast.model.layers[0].self_attn.q_proj)
    gc.disable()
    try:
        del fast
        assert layer() is None
    finally:
        gc.enable()


def test_longrope_on_either_side_of_its_limit(device):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5, **factors}
    fast, plain = pair(decoders.model("phi3", None, device, rope_parameters=rope, original_max_position_embeddings=16))
    for length in (5, 20, 5):
        assert errors(fast, plain, prompts(device, [length]), 4).max() < 1e-4
    with pytest.warns(UserWarning, match="may pass 16 tokens"):
        fast.generate(**prompts(device, [14]), max_new_tokens=4)


def test_a_window_that_only_the_cache_knows_of(device):
    models, inputs = pair(decoders.model("moshi", None, device, sliding_window=6, ffn_dim=64)), prompts(device)
    options = {"max_new_tokens": 4, "output_logits": True} | WHOLE
    torch.testing.assert_close(*(generate(model, **inputs, **options).logits for model in models), rtol=0, atol=1e-4)


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


def flattening(model):
    """Reads q in a way that a slice of a joined product does not allow."""

    class Attention(type(model.model.layers[0].self_attn)):
        def forward(self, hidden_states, **kwargs):
            self.q_proj(hidden_states).view(-1)
            return super().forward(hidden_states, **kwargs)

    model.model.layers[0].self_attn.__class__ = Attention


@pytest.mark.parametrize(
    ("reason", "options", "change"),
    [
        ("beam search", {"num_beams": 2}, None),
        ("hidden states", {"output_hidden_states": True}, None),
        ("use_cache", {"use_cache": False}, None),
        ("DynamicCache", {"cache_implementation": "static", "disable_compile": True}, None),
        ("hooks", {}, hooked),
        ("fails with joined layers", {}, flattening),
    ],
)
def test_the_ordinary_way_is_announced_once(reason, options, change, device):
    plain = decoders.model("llama", None, device)
    if change:
        change(plain)
    inputs = prompts(device) | options | WHOLE | {"max_new_tokens": 3}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast, _ = pair(plain)
        for _ in range(2):
            assert torch.equal(fast.generate(**inputs).sequences, plain.generate(**inputs).sequences)
    said = [str(each.message) for each in caught if "aiter_go" in str(each.message)]
    assert len(said) == 1
    assert reason in said[0]
    if not change:
        assert errors(fast, plain, prompts(device), 2).max() < 1e-4


def test_a_second_call_during_the_first(device):
    fast, plain = pair(decoders.model("llama", None, device))
    inputs, others, inner = prompts(device), prompts(device), []

    def meanwhile(tokens, scores):
        thread = threading.Thread(target=lambda: inner.append(fast.generate(**others, max_new_tokens=2)))
        thread.start()
        thread.join()
        return scores

    with pytest.warns(UserWarning, match="another call"):
        outer = fast.generate(**inputs, max_new_tokens=3, logits_processor=[meanwhile])
    assert torch.equal(outer, plain.generate(**inputs, max_new_tokens=3))
    assert torch.equal(inner[-1], plain.generate(**others, max_new_tokens=2))


def test_other_things_than_decoders():
    with pytest.raises(TypeError, match="model is a str"):
        aiter_go.optimize("gpt2")
    net = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="stays as it is"):
        assert aiter_go.optimize(net) is net
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    with pytest.warns(UserWarning, match="ordinary way"):
        fast, plain = pair(transformers.T5ForConditionalGeneration(config).eval())
    assert torch.equal(*(model.generate(torch.tensor([[3, 4]]), max_new_tokens=2) for model in (fast, plain)))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:aiter_go.optimize")
def test_an_old_graph_is_not_freed_during_a_capture(monkeypatch):
    model, begin, old = tiny.model("llama").cuda(), torch.cuda.CUDAGraph.capture_begin, [torch.cuda.CUDAGraph()]
    with torch.cuda.graph(old[0]):
        torch.ones(4, device="cuda")

    def begin_amid_garbage(*args, **kwargs):
        begin(*args, **kwargs)
        cycle = [*old]
        cycle.append(cycle)
        del cycle, old[:]
        return [[] for _ in range(100_000)]  # enough to start the collector

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_amid_garbage)
    tokens = aiter_go.optimize(model).generate(tiny.TOKENS[:1].cuda(), min_new_tokens=8, max_new_tokens=8)
    assert not old and tokens.shape[1] == tiny.TOKENS.shape[1] + 8
