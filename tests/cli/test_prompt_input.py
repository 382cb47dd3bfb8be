import io
import os
import sys
import threading
from pathlib import Path

import pytest

from ata_integrations.cli import prompt_input
from ata_integrations.cli.prompt_input import read_prompt
from ata_integrations.errors import ATAError


@pytest.mark.parametrize("file", [None, Path("-")])
def test_piped_text_precedes_prompt_argument(monkeypatch, file):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"A report.\n")))
    assert read_prompt("Summarize this", file) == "A report.\n\nSummarize this"


def test_piped_text_precedes_prompt_file(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"A report.\n")))
    (file := tmp_path / "prompt.txt").write_text("Summarize this")
    assert read_prompt(None, file) == "A report.\n\nSummarize this"


def test_slow_pipe_is_read_completely_after_notice(monkeypatch, capsys):
    read_descriptor, write_descriptor = os.pipe()

    def write_and_close():
        with open(write_descriptor, "w") as pipe:
            pipe.write("A report.")

    monkeypatch.setattr(prompt_input, "STDIN_NOTICE_DELAY_SECONDS", 0)
    threading.Timer(0.3, write_and_close).start()
    with open(read_descriptor) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert read_prompt("Summarize this") == "A report.\n\nSummarize this"
    assert "Waiting for standard input" in capsys.readouterr().err


def test_terminal_closed_or_write_only_stdin_adds_no_text(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(b"Typed ahead"))
    terminal.isatty = lambda: True
    with open(os.open(os.devnull, os.O_WRONLY)) as write_only:
        for stdin in (terminal, None, write_only):
            monkeypatch.setattr(sys, "stdin", stdin)
            assert read_prompt("Hi") == "Hi"
            with pytest.raises(ATAError, match=r"[Ss]tandard input"):
                read_prompt(None)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_file_is_rejected(tmp_path, encoding):
    (file := tmp_path / "prompt.txt").write_bytes("Where is Köln?".encode(encoding))
    with pytest.raises(ATAError, match="Save it as UTF-8"):
        read_prompt(None, file)


def test_missing_file_and_conflicting_sources_are_rejected(tmp_path):
    with pytest.raises(ATAError, match="No such file"):
        read_prompt(None, tmp_path / "missing")
    with pytest.raises(ATAError, match="not both"):
        read_prompt("Hi", tmp_path)
