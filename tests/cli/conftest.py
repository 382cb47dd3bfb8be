import io
import sys
from typing import NamedTuple

import pytest

from ata_integrations.cli import main


class CommandResult(NamedTuple):
    exit_code: int | str
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_main(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["ata", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_main
