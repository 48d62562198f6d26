"""Cuts text of any length into windows of tokens."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

WINDOW = 512
PIECE = 1 << 15  # characters that are tokenized at once
_UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


def window_of(model: Any, wanted: int = WINDOW) -> int:
    """As many of the wanted tokens as the model has positions for."""
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    positions = getattr(config, "max_position_embeddings", None)
    return min(wanted, positions) if isinstance(positions, int) and positions > 0 else wanted


def tokens(pieces: Iterable[str], tokenizer: Any) -> Iterator[int]:
    """Of one text that arrives in pieces. It is cut before a word, where a tokenizer would cut it too."""
    held = ""
    for piece in pieces:
        for start in range(0, len(piece), PIECE):
            held += piece[start : start + PIECE]
            if len(held) >= PIECE:
                cut = match.end() if (match := _UP_TO_LAST_WORD.match(held)) else len(held)
                yield from tokenizer(held[:cut], add_special_tokens=False, verbose=False).input_ids
                held = held[cut:]
    yield from tokenizer(held, add_special_tokens=False, verbose=False).input_ids


def windows(ids: Iterable[int], tokenizer: Any, length: int) -> Iterator[list[int]]:
    """The last may be shorter. Each starts with the token that the tokenizer starts a text with, if there is one."""
    start = [
        first for first in tokenizer("a").input_ids[:1] if first in (tokenizer.bos_token_id, tokenizer.cls_token_id)
    ]
    window = list(start)
    for token in ids:
        window.append(token)
        if len(window) >= length:
            yield window
            window = list(start)
    if len(window) > len(start):
        yield window
