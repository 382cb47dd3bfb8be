"""Track the active sub-task by the list labels in the output: more reliable than attention."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple, Self

from ata_integrations.utils.list_labels import Label, is_partial_label


class LineText(NamedTuple):
    """A piece of the output, and the sub-task whose answer contains it, if a label says so."""

    text: str
    subtask_index: int | None
    is_label: bool = False


class LabelTracker:
    """Distinguishes the labels that start a sub-task's answer from those of a nested list."""

    def __init__(self, labels: Mapping[int, Label], prompt: str) -> None:
        self._indices = {label.number: index for index, label in labels.items()}
        self._prompt_keyword = next(iter(labels.values())).keyword
        self._prompt = prompt.lower()
        self._line_head: str | None = ""
        """The start of the current line, while it may still become a label."""
        self._answer = ""
        """The output since ``last_label``."""
        self._is_spaced = False
        self._nested_number = self._forced_number = 0
        self.last_label: Label | None = None
        self.subtask_index: int | None = None
        """The sub-task that ``last_label`` started."""
        self.is_consistent = True
        """False once the labels no longer map one-to-one to sub-tasks."""

    @classmethod
    def from_labels(cls, texts: Mapping[int, str], prompt: str) -> Self | None:
        """Return a tracker if ``texts``, by sub-task index, are two or more ascending labels."""
        parsed = {index: Label.parse_prefix(f"{text} ") for index, text in texts.items()}
        labels = {index: label for index, label in parsed.items() if label}
        is_ascending = all(a.number < b.number for a, b in pairwise(labels.values()))
        return cls(labels, prompt) if len(labels) == len(texts) > 1 and is_ascending else None

    def add_text(self, text: str) -> list[LineText]:
        """Return the pieces whose sub-task is now known. A possible label is buffered."""
        pieces = []
        for line in text.splitlines(keepends=True):
            if self._line_head is not None:
                line, self._line_head = self._line_head + line, None
                if is_partial_label(line):
                    self._line_head = line
                    continue
                if (label := Label.parse_prefix(line)) and self._accept_label(label):
                    pieces.append(LineText(line[: label.length], self.subtask_index, True))
                    line = line[label.length :]
            pieces.append(LineText(line, self.subtask_index))
            self._answer += line
            self._line_head = "" if line.endswith("\n") else None
        return pieces

    def flush(self) -> list[LineText]:
        """Return the buffered text at the end of the output."""
        text, self._line_head = self._line_head, None
        is_label = (label := Label.parse_prefix(f"{text} ")) and self._accept_label(label)
        return [LineText(text, self.subtask_index, bool(is_label))] if text else []

    def take_next_label(self) -> str | None:
        """Return a separator and the next label, once, if a sub-task follows the last label."""
        label = self.last_label
        if not label or not self.is_consistent or self._line_head:
            return None
        number = next((number for number in self._indices if number > label.number), 0)
        if number <= self._forced_number:
            return None
        self._forced_number = number
        separator = "\n\n" if self._is_spaced or "\n" in self._answer.strip() else "\n"
        newline_count = len(self._answer) - len(self._answer.rstrip("\n"))
        return separator[newline_count:] + label.format_text(offset=number - label.number)

    def _accept_label(self, label: Label) -> bool:
        """Record ``label``, and return whether it starts the answer to a later sub-task."""
        last_label = self.last_label
        if last_label is None:
            # A word that the prompt does not use, as in "Step 1:", labels something else.
            abbreviation = self._prompt_keyword
            is_expanded = abbreviation and label.keyword.startswith(abbreviation)
            is_known = is_expanded or label.keyword in self._prompt
            is_accepted = bool(is_known) and label.number in list(self._indices)[:2]
        elif label.style != last_label.style:
            return False
        elif label.number in (1, self._nested_number + 1):
            self._nested_number, is_accepted = label.number, False
        else:
            self.is_consistent &= label.number <= max(self._indices)
            is_accepted = label.number > last_label.number and label.number in self._indices
        if is_accepted:
            self.last_label, self.subtask_index = label, self._indices[label.number]
            self._is_spaced = self._answer.endswith("\n\n")
            self._answer, self._nested_number = "", 0
        return is_accepted
