import io

import pytest
from rich.console import Console

from ata_integrations import Structure
from ata_integrations.display.live import print_stream
from ata_integrations.errors import GenerationError
from ata_integrations.protocol.outputs import Answer, TextDelta
from ata_integrations.protocol.stream import Channel, Stream
from tests.display.examples import build_answered_report, build_report


def create_stream(*events):
    channel = Channel()
    for event in events:
        channel.send(event)
    return Stream(channel)


@pytest.fixture
def terminal():
    return Console(file=io.StringIO(), force_terminal=True, color_system=None)


def test_terminal_output_ends_with_highlighted_answer(terminal):
    text = "a b\x1b[2J"
    answer = Answer(text, (), "stop", 1, 1, build_answered_report("a", "b\x1b[2J"))
    print_stream(create_stream(TextDelta(text), answer), terminal, terminal)
    assert "[1] a [2] b\\u001b[2J" in terminal.file.getvalue()
    assert "\x1b[2J" not in terminal.file.getvalue()


def test_terminal_output_marks_truncated_single_task(terminal):
    answer = Answer("a", (), "length", 1, 1, build_report(Structure(text="Hello")))
    print_stream(create_stream(TextDelta("a"), answer), terminal, Console(file=io.StringIO()))
    assert terminal.file.getvalue().count("truncated at the token limit") == 1


def test_partial_text_is_kept_after_error(terminal):
    with pytest.raises(GenerationError):
        print_stream(
            create_stream(TextDelta("Half"), GenerationError("Failed")), terminal, terminal
        )
    assert terminal.file.getvalue().endswith("Half\n")
