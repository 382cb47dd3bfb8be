"""A tokenizer converted for llguidance, and Lark expressions over its special tokens."""

import re
from typing import Any

from llguidance.hf import from_tokenizer

from ata_integrations.errors import ModelError
from ata_integrations.formats.schema.lark import quote_literal

TEXT_RULE = "TEXT: /(?s:.+)/"


class Vocabulary:
    """A model's tokenizer, converted for llguidance."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: frozenset[int]) -> None:
        self.size = size
        self.end_tokens = sorted(end_tokens)
        try:
            self.tokenizer = from_tokenizer(tokenizer, max(size, len(tokenizer)), self.end_tokens)
        except ValueError as error:
            raise ModelError(
                f"This tokenizer does not support tools or structured output: {error}"
            ) from None
        self.special_tokens = {
            text: token
            for text, token in tokenizer.get_added_vocab().items()
            if self.tokenizer.is_special_token(token) and token not in end_tokens
        }
        """Tokens that a grammar matches by id only, never by their text."""

    def split_text(self, text: str) -> list[str]:
        """Split `text` into special tokens and the text between them."""
        present = sorted(filter(text.__contains__, self.special_tokens), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [piece for piece in pieces if piece]

    def build_literal(self, text: str) -> str:
        """Build the Lark expression that matches `text`."""
        special = self.special_tokens
        return " ".join(
            f"<[{special[piece]}]>" if piece in special else quote_literal(piece)
            for piece in self.split_text(text)
        )

    def build_special_tokens(self, excluded_text: str) -> str:
        """Build the expression for any special token but `excluded_text`; "" if there is none."""
        token_ids = [
            str(token) for text, token in self.special_tokens.items() if text != excluded_text
        ]
        return f"<[{','.join(token_ids)}]>" if token_ids else ""

    def build_terminated_text(self, name: str, terminator: str) -> list[str]:
        """Build the rule `name`, for any text up to and including the first `terminator`.

        The text may hold special tokens. The terminator may also be spelled with ordinary tokens,
        because a parser cannot tell the difference.
        """
        first, *others = self.split_text(terminator)
        endings = f"{name}_ending"
        if first in self.special_tokens:
            endings += f" | TEXT? {self.build_literal(first)}"
        special = self.build_special_tokens(first)
        body = f"(TEXT? {special})*" if special else ""
        return [
            TEXT_RULE,
            # A lazy lexeme ends the text as soon as it matches.
            f"{name}_ending[lazy]: TEXT? {quote_literal(first)}",
            f"{name}: {body} ({endings}) {self.build_literal(''.join(others))}",
        ]
