"""`tailrace chat`: a console. Only the replies go to standard output, so it also works in a pipe."""

import argparse
import contextlib
import io
import os
import shlex
import sys
from collections.abc import Iterator

from tailrace._generation_config import GenerationConfig
from tailrace._log import notice
from tailrace._pipeline import Pipeline
from tailrace._session import Session
from tailrace.cli import model_flags
from tailrace.text.files import open_text
from tailrace.text.prompts import Prompt

_PROMPT = "\ndouble enter to end input >>> "
_MOST_TOKENS = 4096
_COMMANDS = ("exit", "end")

add_arguments = model_flags.add_arguments


def main(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    interactive = sys.stdin.isatty()
    failed = False
    with model_flags.open_pipeline(arguments) as pipe:
        session = pipe.session()
        # Piped input is a file like any other, unless the locale names another encoding.
        if not interactive and isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.encoding == "utf-8":
            sys.stdin = open_text(sys.stdin.detach(), errors="replace")
        if len(adapters := pipe._runner.adapter_names) > 1:
            notice(f"the replies come from the first adapter, {adapters[0]}")
        if interactive:
            notice("an empty line sends; `end` forgets the conversation; `exit` quits; Ctrl-C stops a reply")
            if pipe._runner.info.vision:
                notice("a line `/image PATH` attaches an image, from a file or a URL")
        for message in messages(interactive):
            if message == "exit":
                break
            if message == "end":
                session.close()
            else:
                try:
                    failed |= not _answer(pipe, session, message)
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                    print()
    return int(failed and not interactive)


def messages(interactive: bool) -> Iterator[str]:
    """An empty line or the end of the input ends a message. A command needs neither."""
    on_terminal = interactive and sys.stdout.isatty()
    if on_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - Gives input() editing and history.
    lines: list[str] = []
    while True:
        prompt = _PROMPT if interactive and not lines else ""
        if not on_terminal:
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            line = input(prompt if on_terminal else "")
        except EOFError:
            break
        if not lines and line.strip() in _COMMANDS:
            yield line.strip()
        elif line.strip():
            lines.append(line)
        elif lines:
            yield "\n".join(lines)
            lines = []
    if lines:
        yield "\n".join(lines)


def _with_images(message: str) -> Prompt:
    """Each line `/image PATH` attaches an image."""
    parts = [
        {"type": "image", "image": _image_source(line.strip().removeprefix("/image").strip())}
        if line.split()[:1] == ["/image"]
        else {"type": "text", "text": line}
        for line in message.split("\n")
    ]
    return [{"role": "user", "content": parts}] if any("image" in part for part in parts) else message


def _image_source(typed: str) -> str:
    """A file dragged onto a terminal arrives quoted, or with its spaces escaped."""
    if not os.path.lexists(typed):
        with contextlib.suppress(ValueError):
            [typed] = shlex.split(typed)
    return typed


def _answer(pipe: Pipeline, session: Session, message: str) -> bool:
    if pipe.chat_template.capability == "completion":
        session.close()
    config = GenerationConfig(do_sample=True, max_new_tokens=_MOST_TOKENS)
    adapter = next(iter(pipe._runner.adapter_names), None)
    responses = pipe.chat(_with_images(message), session, config, stream_response=True, adapter_name=adapter)
    is_reasoning = False
    with contextlib.closing(responses):
        for response in responses:
            if response.reasoning_content:
                is_reasoning = True
                print(response.reasoning_content, end="", file=sys.stderr, flush=True)
            if is_reasoning and (response.text or response.finish_reason):
                is_reasoning = False
                print("\n", file=sys.stderr, flush=True)
            print(response.text, end="", flush=True)
    print(flush=True)
    if response.finish_reason == "length":
        notice(f"the reply was cut after {response.generate_token_len} tokens")
    if response.error_code == "context_length_exceeded" and session.history:
        notice("type `end` to start a new conversation")
    return bool(response.finish_reason != "error")
