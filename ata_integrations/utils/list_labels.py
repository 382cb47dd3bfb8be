"""The parser of list labels such as `2.`, `(b)` or `**Problem 2:**`."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self

import regex

STREAMING_SYNTAX = regex.compile(
    r"""(?P<prefix>\#{0,6}\ ?\**(?:(?P<keyword>\p{L}{1,12}?)\ ?\#?|[(（\[\#])??)
    (?P<ordinal>\d{1,3}|(?<!\p{L})[a-z]|(?P<circled>[①-⑳]))
    (?P<suffix>(?(circled)|(?:[.:)\]]\**(?=\s)|[）：、]\**)))""",
    regex.IGNORECASE | regex.VERBOSE,
)
"""For a line that may still grow: it matches only once later text cannot undo the match."""


def is_partial_label(line: str) -> bool:
    """Whether `line` has no label yet, but further text could complete one."""
    match = STREAMING_SYNTAX.match(line, partial=True)
    return bool(match and match.partial)


def parse_ordinal(ordinal: str) -> int:
    """Return the 1-based position for digits, a circled or Chinese numeral, or a letter."""
    if ordinal.isdecimal():
        return int(ordinal)
    return int(unicodedata.numeric(ordinal, 0)) or ord(ordinal.lower()) - ord("a") + 1


@dataclass(frozen=True)
class Label:
    """A list label at the start of a line. `keyword` is the lowercased word within `prefix`."""

    prefix: str
    ordinal: str
    suffix: str
    keyword: str

    @classmethod
    def parse_prefix(
        cls, line: str, syntax: re.Pattern[str] | regex.Pattern[str] = STREAMING_SYNTAX
    ) -> Self | None:
        """Parse the label at the start of `line`; `None` if it is absent or incomplete."""
        if match := syntax.match(line):
            keyword = (match["keyword"] or "").lower()
            return cls(match["prefix"], match["ordinal"], match["suffix"], keyword)
        return None

    @property
    def number(self) -> int:
        """The 1-based position in the list."""
        return parse_ordinal(self.ordinal)

    @property
    def length(self) -> int:
        """The number of characters parsed."""
        return len(self.prefix + self.ordinal + self.suffix)

    @property
    def style(self) -> tuple[str, str, bool]:
        """A key that is equal for all labels of one list."""
        return self.prefix, self.suffix, self.ordinal.isalpha()

    def format_text(self, offset: int = 0) -> str:
        """Return the text of the label `offset` positions after this one."""
        is_decimal = self.ordinal.isdecimal()
        ordinal = str(self.number + offset) if is_decimal else chr(ord(self.ordinal) + offset)
        return self.prefix + ordinal + self.suffix
