"""Size-limited text input and atomic file output."""

import io
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from ata_integrations.errors import DataError


def read_text(path: Path, max_megabytes: int) -> str:
    """Read a UTF-8 file and normalize its line endings to ``\\n``."""
    try:
        with path.open("rb") as file:
            return decode_stream(file, str(path), max_megabytes)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def decode_stream(stream: BinaryIO, source_name: str, max_megabytes: int) -> str:
    """Decode ``stream`` like ``read_text``. Error messages call it ``source_name``."""
    max_bytes = max_megabytes * 2**20
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise DataError(f"{source_name} is larger than the limit of {max_megabytes} MB.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{source_name} is not UTF-8 text (line {line_number}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DataError(
            f"{source_name} contains NUL bytes, so it is binary or UTF-16. Save it as UTF-8."
        )
    return text


def write_atomically(path: Path, text: str) -> None:
    """Replace the content of ``path`` with ``text``; readers never see a partial write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
