"""The batches that a model is calibrated on: the user's, or text that the model writes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._formats import Packed, Scheme
from aiter_go._messages import progress
from aiter_go._nn.experts import Experts
from aiter_go._nn.linear import QuantizedLinear, float_weight
from aiter_go._nn.stacked import StackedExperts, can_stack
from aiter_go._quantize import text
from aiter_go._quantize.placement import Call, Members, substituted, tensors_of
from aiter_go._quantize.plan import Plan

MAX_BATCHES = 512  # each has a thread
MAX_TOKENS = 65536  # of text
_BATCH_TOKENS = 4096
_OWN_LENGTH, _OWN_ROWS_AT_ONCE = 256, 128


def batches(model: nn.Module, data: Any, tokenizer: Callable[[Any], Any] | None) -> list[Call]:
    """`data` is text, a batch, or an iterable of either. A batch is a tensor, or a tuple or dict of arguments."""
    if isinstance(data, (str, Tensor, Mapping)):
        data = [data]
    if isinstance(data, bytes) or not isinstance(data, Iterable):
        raise TypeError(f"data is a {type(data).__name__}, expected text, a batch of inputs, or an iterable of either")
    items = iter(data)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    if first and isinstance(first[0], str):
        calls = _of_text(model, items, tokenizer)
    else:
        calls = [_call(item) for item in itertools.islice(items, MAX_BATCHES + 1)]
    if not calls:
        raise ValueError("data is empty, expected text or batches of inputs")
    if len(calls) > MAX_BATCHES:
        raise ValueError(f"data has more than {MAX_BATCHES} batches, expected fewer or larger ones")
    device = next((parameter.device for parameter in model.parameters()), None)
    return [call.map(lambda x: x.detach().to(device)) for call in calls]


def _call(item: Any) -> Call:
    if isinstance(item, Mapping):
        return Call((), dict(item))
    if not isinstance(item, (Tensor, tuple, list)):
        raise TypeError(
            f"data holds a {type(item).__name__}, expected only text, or tensors, tuples and dicts of inputs"
        )
    return Call((item,) if isinstance(item, Tensor) else tuple(item), {})


def _of_text(model: nn.Module, texts: Iterable[Any], find_tokenizer: Callable[[Any], Any] | None) -> list[Call]:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ValueError("data is text, but the model has an encoder and a decoder: expected dicts with both's inputs")
    if (tokenizer := find_tokenizer and find_tokenizer(model)) is None:
        raise ValueError("data is text, but the model names no folder with a tokenizer: expected batches of its inputs")

    def tokens(item: Any) -> Iterable[int]:
        if not isinstance(item, str):
            raise TypeError(f"data holds a {type(item).__name__} among its texts, expected only text")
        return text.tokens([item], tokenizer) if item and not item.isspace() else ()

    ids = itertools.islice(itertools.chain.from_iterable(map(tokens, texts)), MAX_TOKENS)
    windows = text.windows(ids, tokenizer, text.window_of(model))
    return [call for _, alike in itertools.groupby(windows, len) for call in _of_tokens(torch.tensor(list(alike)))]


def _of_tokens(rows: Tensor) -> list[Call]:
    """The first batch is small, as `find_folds` runs it several times."""
    parts = rows[:1], *rows[1:].split(max(_BATCH_TOKENS // rows.shape[1], 1))
    return [Call((part,), {}) for part in parts if len(part)]


def own_text(model: Any, plan: Plan, device: torch.device | None, verbose: bool) -> list[Call]:
    """Samples at temperature 1 from random first tokens, with a fixed seed.

    The model writes with its layers rounded to nearest, so that all of it fits on `device`. The head stays as it is:
    with a rounded one, GPT-2 repeats a few rare words.
    """
    generates = getattr(model, "can_generate", lambda: False)() and model.main_input_name == "input_ids"
    if not generates or model.config.is_encoder_decoder:
        name = type(model).__name__
        raise ValueError(f"data is None, but a {name} cannot write its own text: expected typical inputs as data")
    length = text.window_of(model, _OWN_LENGTH)
    rows = -(-_tokens_wanted(model, plan) // length)
    counts = [min(_OWN_ROWS_AT_ONCE, rows - done) for done in range(0, rows, _OWN_ROWS_AT_ONCE)]
    steps = progress(itertools.count(), "Writing text", verbose, len(counts) * (length - 1), "step")
    generator = torch.Generator().manual_seed(0)
    with substituted(_rounded(model, plan, device)):
        written = [_write(model, count, length, generator, steps) for count in counts]
    return _of_tokens(torch.cat(written).to(model.device))


def _tokens_wanted(model: nn.Module, plan: Plan) -> int:
    """Some for each input of the widest layer, and more where experts share them."""
    widest = max(float_weight(model.get_submodule(name)).shape[1] for name in plan.layers)
    return min(max(4 * widest, min(16 * widest, 8192)) * (4 if plan.mixtures else 1), MAX_TOKENS)


def _rounded(model: Any, plan: Plan, device: torch.device | None) -> Members:
    layers = {model.get_submodule(name) for name in plan.layers} - {model.get_output_embeddings()}

    def within(parent: Any) -> Members:
        members: Members = {}
        for name, child in parent._modules.items():
            if child in layers:
                members[parent, name] = packed = QuantizedLinear._in_place_of(child, Scheme("nvfp4"))
                packed._store(Packed.nearest(float_weight(child).to(device), packed._scheme))
                packed._parameters["bias"] = None if child.bias is None else child.bias.to(device)
            elif child is not None:
                inner = within(child)
                if isinstance(child, Experts):
                    with substituted(inner):
                        inner = {(parent, name): StackedExperts(child)} if can_stack(child) else inner
                members |= inner
        return members

    others = {key: x.to(device) for key, x in tensors_of(model).items() if key[0] not in layers}
    return others | within(model) | {(model, "generation_config"): type(model.generation_config)()}


def _write(model: Any, rows: int, length: int, generator: torch.Generator, steps: Iterator[int]) -> Tensor:
    """Every other row starts with the model's first token, if it has one, and has its random token second."""
    config = model.config.get_text_config()
    random = torch.randint(config.vocab_size, (rows, 1), generator=generator, device="cpu").to(model.device)
    first, start = random.clone(), getattr(config, "bos_token_id", None)
    if has_start := isinstance(start, int) and 0 <= start < config.vocab_size:
        first[::2] = start

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves greedy decoding one choice. The numbers come from the CPU, and not from torch's global generator."""
        next(steps)
        shares = scores.float().softmax(-1).cumsum(-1)
        chance = torch.rand(rows, 1, generator=generator, dtype=torch.float32, device="cpu").to(shares.device)
        chosen = torch.searchsorted(shares, chance * shares[:, -1:]).clamp(max=scores.shape[1] - 1)
        if has_start and ids.shape[1] == 1:
            chosen[::2] = random[::2].to(chosen.device)
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)

    options = {"attention_mask": torch.ones_like(first), "max_new_tokens": length - 1, "use_cache": True}
    return model.generate(first, logits_processor=[draw], do_sample=False, **options)
