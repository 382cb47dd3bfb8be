"""Reading of a command's prompt from its argument, a file and standard input."""

import errno
import io
import os
import sys
import threading
from pathlib import Path

from ata_integrations.errors import DataError, RequestError
from ata_integrations.utils.files import decode_stream, read_text

MAX_PROMPT_MEGABYTES = 8
STDIN_NOTICE_DELAY_SECONDS = 2.0
_STDIN_NOTICE = "Waiting for standard input to end. If there is none, run with `< /dev/null`."


def read_prompt(prompt: str | None, file: Path | None = None) -> str:
    """Return standard input, then ``prompt`` or the text of ``file``, joined by a blank line.

    A terminal is read only if ``prompt`` or ``file`` is ``-``. Line endings become ``\\n``.
    """
    is_stdin_required = prompt == "-" or file == Path("-")
    argument_text = _read_argument(prompt, None if file == Path("-") else file)
    is_stdin_redirected = sys.stdin is not None and not sys.stdin.isatty()
    if not (argument_text or is_stdin_required or is_stdin_redirected):
        raise RequestError("Pass a prompt as an argument, with --file or on standard input.")
    if is_stdin_required or not argument_text:
        stdin_text = _require_text(_read_stdin(), "Standard input")
    else:
        stdin_text = _read_stdin_with_notice().rstrip() if is_stdin_redirected else ""
    return "\n\n".join(filter(None, (stdin_text, argument_text)))


def _read_argument(prompt: str | None, file: Path | None) -> str:
    if file is not None:
        if prompt is not None:
            raise RequestError("Pass the prompt as an argument or with --file, not both.")
        return _require_text(read_text(file, MAX_PROMPT_MEGABYTES), f"The file {file}")
    if prompt is None or prompt == "-":
        return ""
    text = decode_stream(io.BytesIO(os.fsencode(prompt)), "The prompt", MAX_PROMPT_MEGABYTES)
    return _require_text(text, "The prompt")


def _read_stdin() -> str:
    if sys.stdin is None:  # The file descriptor is closed.
        return ""
    try:
        return decode_stream(sys.stdin.buffer, "Standard input", MAX_PROMPT_MEGABYTES)
    except OSError as error:
        if error.errno == errno.EBADF:  # `nohup` opens standard input for writing only.
            return ""
        raise DataError(f"Cannot read standard input: {error}.") from error


def _read_stdin_with_notice() -> str:
    """Read standard input, and explain the wait if an inherited pipe stays open."""
    timer = threading.Timer(
        STDIN_NOTICE_DELAY_SECONDS, print, [_STDIN_NOTICE], {"file": sys.stderr}
    )
    timer.start()
    try:
        return _read_stdin()
    finally:
        timer.cancel()


def _require_text(text: str, source_name: str) -> str:
    if not text.strip():
        raise RequestError(f"{source_name} is empty.")
    return text.rstrip()
