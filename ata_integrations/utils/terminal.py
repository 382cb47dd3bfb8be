"""Terminal output: escaping of untrusted text, and the progress bar."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL_CODES = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}
_ESCAPES = {code: f"\\u{code:04x}" for code in _CONTROL_CODES}


def escape_control_characters(text: str) -> str:
    """Replace each C0 or C1 control character in ``text`` with its ``\\uXXXX`` escape.

    Newlines and tabs are kept, and CRLF becomes LF. The escapes are valid in JSON strings, so
    serialized JSON parses to the same value afterwards.
    """
    return text.replace("\r\n", "\n").translate(_ESCAPES)


def create_progress_bar(*, is_enabled: bool = True) -> "Progress":
    """Return a bar on standard error, with a count and the remaining and elapsed time."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), disable=not is_enabled)
