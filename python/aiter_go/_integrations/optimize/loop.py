"""Greedy decoding and sampling, with the results of transformers' `_sample`.

The host launches the step that reads a token before it looks at that token, so the GPU never waits for it. Processors,
stopping criteria and streamers are called as often as ever, and the random numbers are the same.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from aiter_go._integrations.optimize import Unsupported
from aiter_go._integrations.optimize.decoder import Decoder, working_copy


class Texts:
    """A batch that is being continued. Making it reads the prompts, and changes nothing of the caller's."""

    def __init__(
        self, decoder: Decoder, input_ids: Tensor, config: Any, more: int, model_kwargs: dict[str, Any]
    ) -> None:
        """`more` is the most new tokens that a text may get."""
        self.decoder, model = decoder, decoder.reader
        self.cache_name = "cache" if "cache" in model_kwargs else "past_key_values"  # transformers renamed it
        self.given: Any = model_kwargs.get(self.cache_name)
        self.dynamic = working_copy(self.given)
        kwargs = model_kwargs | {self.cache_name: self.dynamic}
        kwargs.pop("tokenizer", None)  # of the stop strings
        embeds = kwargs.get("inputs_embeds")
        batch, length = (input_ids if embeds is None else embeds).shape[:2]
        self._check_frequencies(kwargs, length + more)

        unread = length - cached if (cached := self.dynamic.get_seq_length()) < length else length
        decoder.compile_ahead(batch, batch * min(config.prefill_chunk_size or unread, unread))
        outputs = model._prefill(input_ids, config, kwargs)
        self.logits = outputs.logits[:, -1]
        if outputs.get(self.cache_name) is not self.dynamic:  # Phi-3 starts a new one for a long prompt
            self.dynamic = working_copy(outputs.get(self.cache_name))
        self.count = self.dynamic.get_seq_length()  # of tokens in the cache
        self.step: Any = None
        if more > 1:
            kwargs = model._update_model_kwargs_for_generation(outputs, kwargs) | {self.cache_name: self.dynamic}
            self._move(self._take_step_inputs(input_ids, kwargs), more)

    def _take_step_inputs(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Asks the model what it wants with the next token, and returns that token's positions."""
        if not self.dynamic.layers or not all(layer.is_initialized for layer in self.dynamic.layers):
            raise Unsupported("some layers of the model keep no keys and values")
        batch = len(input_ids)
        longer = torch.cat([input_ids, input_ids.new_zeros(batch, 1)], 1)
        inputs = self.decoder.reader.prepare_inputs_for_generation(longer, next_sequence_length=1, **kwargs)
        self.unpadded, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
        if positions is None or positions.shape[-1] != 1 or inputs.pop("input_ids").shape != (batch, 1):
            raise Unsupported("the model does not take one token and its position at a time")
        if self.unpadded is not None and self.unpadded.shape != (batch, self.count + 1):
            raise Unsupported("the attention mask does not have one entry for each token")
        if inputs.pop(self.cache_name, None) is not self.dynamic:
            raise Unsupported("the model replaces its cache")
        if positions.dim() == 3:  # Qwen-VL needs these only to find the positions
            for name in ("mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"):
                inputs.pop(name, None)
        if others := [name for name, value in inputs.items() if not isinstance(value, (int, float, str, type(None)))]:
            raise Unsupported(f"the model takes {others[0]} with each token")
        self.constants = inputs
        return positions

    def _check_frequencies(self, kwargs: dict[str, Any], longest: int) -> None:
        """Steps keep the rotary frequencies that the prompt had."""
        for rotary, _ in self.decoder.rotaries:
            longrope = rotary.rope_type == "longrope"
            settings = rotary.config.rope_parameters
            limit = settings["original_max_position_embeddings"] if longrope else rotary.original_max_seq_len
            if longest > limit and not (longrope and int(kwargs["position_ids"].max()) >= limit):
                raise Unsupported(f"the text may pass {limit} tokens, where the model changes its rotary frequencies")

    def _move(self, positions: Tensor, more: int) -> None:
        """Goes on in a static cache, for up to `more` tokens."""
        self.step = step = self.decoder.step(self.dynamic, more, positions, self.cache_name, self.constants)
        step.cache.take(self.dynamic, self.count)
        step.positions.copy_(positions)
        step.unpadded.fill_(True)
        if self.unpadded is not None:
            step.unpadded[:, : self.unpadded.shape[1]] = self.unpadded
        for layer in self.dynamic.layers:  # or the prompt would be held twice
            layer.keys = layer.values = None

    def read(self, tokens: Tensor) -> None:
        """Starts the computation of the logits that follow `tokens`."""
        if self.count == self.step.length:
            self.step.cache.give(self.dynamic, self.count)
            positions = self.step.positions
            self.step = None  # its memory may have to make way
            self._move(positions, 1)
        self.logits = self.step(tokens)
        self.count += 1

    def return_cache(self, count: int) -> Any:
        """Leaves the caller's cache with the first `count` tokens."""
        if self.step is not None:
            self.step.cache.give(self.dynamic, count)
        self.given.layers[:] = self.dynamic.layers
        return self.given


class _Report:
    """Brings a step's tokens, and which texts go on, to the host without waiting for later work."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.event = torch.cuda.Event() if device.type == "cuda" else None
        self.values = torch.empty(2, batch, dtype=torch.long, device="cpu", pin_memory=device.type == "cuda")

    def send(self, tokens: Tensor, unfinished: Tensor) -> None:
        self.values.copy_(torch.stack([tokens, unfinished]), non_blocking=True)
        if self.event:
            self.event.record()

    def receive(self) -> tuple[Tensor, bool]:
        if self.event:
            self.event.synchronize()
        return self.values[0].clone(), any(self.values[1].tolist())


def sample(texts: Texts, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> Any:
    whole = config.return_dict_in_generate
    all_scores: Any = () if whole and config.output_scores else None
    all_logits: Any = () if whole and config.output_logits else None
    device = input_ids.device
    pad = config._pad_token_tensor.to(device) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=device)
    report, goes_on = _Report(len(input_ids), device), True
    while goes_on:
        count = texts.count
        logits = texts.logits.to(device, torch.float32, copy=True)
        scores = processors(input_ids, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
        if pad is not None:
            tokens = torch.where(unfinished, tokens, pad)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        unfinished = unfinished & ~criteria(input_ids, all_scores)
        report.send(tokens, unfinished)
        early = device.type == "cuda" and input_ids.shape[1] < criteria.max_length
        if early:
            texts.read(tokens)  # in vain if every text has just ended
        shown, goes_on = report.receive()
        if streamer is not None:
            streamer.put(shown)
        if goes_on and not early:
            texts.read(tokens)

    if streamer is not None:
        streamer.end()
    kept = texts.return_cache(count) if whole or getattr(texts.given, "_is_user_defined", False) else None
    if not whole:
        return input_ids
    return GenerateDecoderOnlyOutput(input_ids, all_scores, all_logits, **{texts.cache_name: kept})  # type: ignore[arg-type]
