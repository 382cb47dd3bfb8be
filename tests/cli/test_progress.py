"""`ata ask` shows one progress display, and no output of the libraries."""

import io
import subprocess
import sys

import pytest
from rich.console import Console

from ata_integrations.cli.progress import show_loading_progress
from ata_integrations.utils.downloads import DOWNLOAD_TQDM_CLASS


def capture_download_progress(is_terminal):
    console = Console(file=io.StringIO(), force_terminal=is_terminal, _environ={"TERM": "xterm"})
    with show_loading_progress(console):
        for total in (1_000, 3_400_000_000):
            with DOWNLOAD_TQDM_CLASS.get()(total=total, unit="B") as bar:
                bar.update(total // 2)
    return console.file.getvalue()


def test_terminal_shows_downloaded_megabytes(capsys):
    assert "Downloading model files: 1,700 of 3,400 MB" in capture_download_progress(True)
    assert capsys.readouterr() == ("", "")
    assert DOWNLOAD_TQDM_CLASS.get() is None


def test_pipe_receives_one_line_for_all_downloads():
    assert capture_download_progress(False) == "Downloading model files...\n"


@pytest.mark.slow
def test_ask_writes_no_library_output_to_stderr(tiny_model_directory):
    command = [sys.executable, "-c", "from ata_integrations.cli import main; main()", "ask"]
    options = ["--model", tiny_model_directory, "--max-tokens", "2", "--compare", "--json", "Hello"]
    result = subprocess.run([*command, *options], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
