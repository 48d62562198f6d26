import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator

from aiter_go._cli import models, speaker

CLEAR = "/clear"


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    speaker.add_arguments(parser, max_new_tokens=1024)
    parser.add_argument("--system", metavar="TEXT", help="a system message, which opens the conversation")
    parser.epilog = f"Each line is a message. {CLEAR} starts afresh, Ctrl-C cuts an answer short, and Ctrl-D ends."
    args = parser.parse_args(argv)
    with models.reporting(parser):
        models.check_text(args.system or "", "--system")
        voice = speaker.Speaker(args)
        if not voice.tokenizer.chat_template:
            raise ValueError(f"{args.model} has no chat template: use the command generate to continue a text")
        opening = [{"role": "system", "content": args.system}] if args.system else []
        if sys.stdin.isatty():
            print(parser.epilog, file=sys.stderr)
        turns: list[dict[str, str]] = []
        for line in lines():
            if line == CLEAR:
                turns = []
                continue
            kept, tokens = fit(voice, opening, [*turns, {"role": "user", "content": line}])
            if len(tokens) >= voice.context:
                print(f"That takes {len(tokens)} tokens, and at most {voice.context - 1} fit.", file=sys.stderr)
                continue
            if len(kept) <= len(turns):
                print(f"Forgetting the oldest messages, as only {voice.context} tokens fit.", file=sys.stderr)
            turns = [*kept, {"role": "assistant", "content": voice.speak(tokens)}]
    return 0


def lines() -> Iterator[str]:
    speaker.standard_input()
    if terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing keys
    try:
        while True:
            if line := input(">>> " if terminal else "").strip():
                yield line
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from None
    except (EOFError, KeyboardInterrupt):
        if terminal:
            print()


def fit(
    voice: speaker.Speaker, opening: list[dict[str, str]], turns: list[dict[str, str]]
) -> tuple[list[dict[str, str]], list[int]]:
    """The latest turns that leave room for an answer, and their tokens."""
    longest = voice.context - min(voice.args.max_new_tokens, voice.context // 4)
    while len(tokens := voice.template(opening + turns)) > longest and len(turns) > 1:
        turns = turns[2:]
    return turns, tokens
