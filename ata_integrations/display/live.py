"""Streaming of an answer to a terminal or a pipe."""

from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ata_integrations.display.reports import TRUNCATION_NOTICE
from ata_integrations.display.results import show
from ata_integrations.display.terminal import render_legend, render_text
from ata_integrations.protocol.outputs import Answer, TextDelta
from ata_integrations.protocol.stream import Stream


def print_stream(stream: Stream, stdout: Console, stderr: Console) -> Answer:
    """Print each text delta of ``stream``, then the legend, and return the answer.

    On a terminal, the highlighted answer replaces the streamed text. A pipe receives the
    unmodified text only, and the legend and the truncation notice go to ``stderr``.
    """
    if stdout.is_terminal:
        answer = _print_live_preview(stream, stdout)
        stdout.print(show(answer), soft_wrap=True)
        return answer
    answer = _consume_stream(stream, lambda text: print(text, end="", file=stdout.file, flush=True))
    print(file=stdout.file, flush=True)
    if answer.finish_reason == "length":
        stderr.print(Text(TRUNCATION_NOTICE, "bold"), soft_wrap=True)
    if answer.report["subtasks"] or answer.report["notes"]:
        stderr.print(render_legend(answer.report, include_answers=True), soft_wrap=True)
    return answer


def _consume_stream(stream: Stream, write_text: Callable[[str], object]) -> Answer:
    with stream:
        for event in stream:
            if isinstance(event, TextDelta):
                write_text(event.text)
    return stream.result()


def _print_live_preview(stream: Stream, console: Console) -> Answer:
    deltas: list[str] = []

    def render_visible_lines() -> Text:
        # Lines that have scrolled off the screen could not be erased afterwards.
        text = render_text("".join(deltas)[-console.width * console.height :])
        return Text("\n").join(text.wrap(console, console.width)[-(console.height - 1) :])

    try:
        with Live(get_renderable=render_visible_lines, console=console, transient=True):
            return _consume_stream(stream, deltas.append)
    except BaseException:  # Keep the partial text after an error or Ctrl-C.
        console.print(render_text("".join(deltas)), soft_wrap=True)
        raise
