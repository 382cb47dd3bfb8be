"""A prompt with `{column}` placeholders, which a row's values fill."""

import re
from functools import cached_property
from typing import Any

from ata_integrations.errors import DataError, RequestError, StructureError
from ata_integrations.structure import Structure, identify
from ata_integrations.utils.ranges import Range
from ata_integrations.utils.row_reader import Row, normalize_column_name
from ata_integrations.utils.row_writer import format_value

_TOKEN = re.compile(r"(\{\{|\}\}|\{[^{}\n]*\}|[{}])")
_SYNTAX_HINT = "Write a column as {name}, and a literal brace as {{ or }}."


class RowTemplate:
    """Its structure is identified once, without any row, so a value is never a sub-task."""

    def __init__(self, source: str) -> None:
        self.text = ""
        """The prompt with literal braces unescaped, and the placeholders' names normalized."""
        self._placeholders: dict[Range, str] = {}
        for index, token in enumerate(_TOKEN.split(source)):
            start, name = len(self.text), token[1:-1].strip()
            if index % 2 == 0:
                self.text += token
            elif token in ("{{", "}}"):
                self.text += token[0]
            elif name:  # A survey's column name is a question, which must not become a sub-task.
                self.text += f"{{{normalize_column_name(name)}}}"
                self._placeholders[start, len(self.text)] = name
            else:
                raise RequestError(f"The template has a stray {token!r}. {_SYNTAX_HINT}")
        self.column_names = list(dict.fromkeys(self._placeholders.values()))
        if not self.column_names:
            raise RequestError(f"The template names no column. {_SYNTAX_HINT}")

    @cached_property
    def structure(self) -> Structure:
        """The structure of `text`."""
        return identify(self.text)

    def has_columns(self, normalized_names: set[str]) -> bool:
        """Whether every placeholder is among `normalized_names`."""
        return normalized_names.issuperset(map(normalize_column_name, self.column_names))

    def get_values(self, location: str, row: Row) -> dict[str, str]:
        """Return the text for each of `column_names`; that of a missing key is empty."""
        values = {}
        for name in self.column_names:
            normalized = normalize_column_name(name)
            keys = [key for key in row if normalize_column_name(key) == normalized]
            if len(keys) > 1 and name not in keys:
                raise DataError(f"{location}: {{{name}}} matches the columns {keys}. Name one.")
            values[name] = format_value(row.get(name, row[keys[0]]) if keys else None).strip()
        return values

    def fill_structure(self, values: dict[str, str]) -> Structure:
        """Return `structure`, with `values` in its text and its spans shifted accordingly."""
        if name := next((name for name, value in values.items() if not value), None):
            raise StructureError(f"The column {name!r} is empty.")  # A model would invent a value.
        text = self.text
        for (start, end), name in reversed(self._placeholders.items()):
            text = text[:start] + values[name] + text[end:]
        if self.structure.kind == "none":
            return Structure(text=text, notes=self.structure.notes)

        def shift_offset(offset: int, *, is_end: bool) -> int:
            """An offset inside a placeholder moves outwards, so that a span has the whole value."""
            shift = 0
            for (start, end), name in self._placeholders.items():
                if start < offset < end:
                    offset = end if is_end else start
                if end <= offset:
                    shift += len(values[name]) - (end - start)
            return offset + shift

        def shift_spans(node: Any) -> Any:
            if isinstance(node, tuple):
                return tuple(map(shift_spans, node))
            if not isinstance(node, dict):
                return node
            fields = {key: shift_spans(value) for key, value in node.items()}
            if "start" in node:
                start = shift_offset(node["start"], is_end=False)
                end = shift_offset(node["end"], is_end=True)
                fields |= {"text": text[start:end], "start": start, "end": end}
            return fields

        return Structure(**shift_spans(self.structure.model_dump()) | {"text": text})
