import argparse
import sys

from aiter_go._cli import models, speaker


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    speaker.add_arguments(parser, max_new_tokens=128)
    add, meaning = parser.add_argument, "a message for a chat model, or the start of a text"
    add("prompt", nargs="?", default="-", metavar="PROMPT", help=f"{meaning} (default: -, for standard input)")
    add("--raw", action="store_true", help="continue PROMPT as it is, without the model's chat template")
    args = parser.parse_intermixed_args(argv)
    with models.reporting(parser):
        prompt = read_prompt() if args.prompt == "-" else args.prompt
        models.check_text(prompt, "PROMPT")
        voice = speaker.Speaker(args)
        chat = bool(voice.tokenizer.chat_template) and not args.raw
        tokens = voice.template([{"role": "user", "content": prompt}]) if chat else voice.tokenizer(prompt).input_ids
        voice.check("PROMPT", tokens)
    voice.speak(tokens, echo=not chat)
    if voice.interrupted:
        raise KeyboardInterrupt
    return 0


def read_prompt() -> str:
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    try:
        prompt = speaker.standard_input().read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text: {error}") from None
    if not prompt:
        raise ValueError("standard input is empty, expected a prompt there or as PROMPT")
    return prompt
