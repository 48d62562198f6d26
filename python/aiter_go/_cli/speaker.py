"""What the commands `generate` and `chat` share: a model that streams its text to standard output."""

import argparse
import operator
import sys
import time
import warnings
from typing import Any

import torch

import aiter_go
from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import Folder
from aiter_go._cli import models
from aiter_go._cli.options import size
from aiter_go._formats.base import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    models.add_arguments(parser, "a model's folder, or its name on the hub; a float model is quantized as it loads")
    add = parser.add_argument
    add("--max-new-tokens", type=size, default=max_new_tokens, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=temperature, default=0.0, metavar="T", help="(default: 0, the likeliest token)")
    add("--precision", choices=PRECISIONS, default="exact", help="int8 is faster on a CPU (default: %(default)s)")


def temperature(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def standard_input() -> Any:
    """As UTF-8 text, with any line endings."""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    return sys.stdin


class _Listener:
    """Passes tokens on to a streamer, and notes them and their times."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.tokens, self.times = streamer, [], []  # type: ignore[var-annotated]

    def put(self, tokens: torch.Tensor) -> None:
        if self.times:  # the prompt comes first
            self.tokens += tokens.tolist()
        self.times.append(time.perf_counter())
        self.streamer.put(tokens)

    def end(self) -> None:
        self.streamer.end()

    def rate(self) -> float:
        """Tokens a second from the first on, before which kernels are compiled and the prompt is read."""
        times = self.times[1:] if len(self.tokens) > 1 else self.times
        return (len(times) - 1) / (times[-1] - times[0])


class Speaker:
    def __init__(self, args: argparse.Namespace) -> None:
        quantized = makers.find(Folder(args.model, revision=args.revision)) is not None
        self.args, self.model = args, models.load(args, args.format or (None if quantized else models.DEFAULT_FORMAT))
        models.require_text_generation(self.model)
        self.tokenizer = models.tokenizer(args, self.model)
        if self.tokenizer is None:
            raise ValueError(f"{args.model} has no tokenizer: save one there")
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
        self.interrupted = False
        self.last: Any = None  # what `generate` returned, with its cache
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            aiter_go.optimize(self.model)

    def template(self, messages: list[dict[str, str]]) -> list[int]:
        import jinja2

        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template of {self.args.model} refuses the messages: {error}") from error

    def check(self, what: str, tokens: list[int]) -> None:
        if not 0 < len(tokens) < self.context:
            raise ValueError(f"{what} has {len(tokens)} tokens, expected from 1 to {self.context - 1}")

    def speak(self, tokens: list[int], echo: bool = False) -> str:
        """Continues `tokens` until the model stops or Ctrl-C is pressed, and returns the new text."""
        from transformers import TextStreamer

        ids, heat = torch.tensor([tokens], device=self.model.device), self.args.temperature
        options: dict[str, Any] = {"do_sample": True, "temperature": heat} if heat else {"do_sample": False}
        options["max_new_tokens"] = min(self.args.max_new_tokens, self.context - len(tokens))
        options |= {"num_beams": 1, "return_dict_in_generate": True, **self._cache_for(tokens)}
        listener = _Listener(TextStreamer(self.tokenizer, skip_prompt=not echo, skip_special_tokens=True))
        self.interrupted = False
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                self.last = self.model.generate(ids, attention_mask=torch.ones_like(ids), streamer=listener, **options)
            except KeyboardInterrupt:
                self.interrupted = True
                listener.end()
        if count := len(listener.tokens):
            print(f"{count} tokens at {listener.rate():.1f} a second on {self.model.device}", file=sys.stderr)
        return self.tokenizer.decode(listener.tokens, skip_special_tokens=True)

    def _cache_for(self, tokens: list[int]) -> dict[str, Any]:
        """The argument of `generate` that spares reading again what `tokens` share with the last text."""
        from aiter_go._integrations.optimize import cache, twin

        last, self.last = self.last, None
        if last is None or any(map(twin.changes_frequencies, self.model.modules())):
            return {}
        name = "cache" if "cache" in last else "past_key_values"  # transformers renamed it
        shared = [*map(operator.eq, last.sequences[0].tolist(), tokens[:-1]), False].index(False)
        return {name: last[name]} if cache.rewind(last.get(name), shared) else {}


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(message, file=sys.stderr)
