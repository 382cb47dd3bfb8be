"""Token-level matching of an expected phrase in a reply.

Case, punctuation, Markdown emphasis and English articles are ignored. Signs, operators, symbol
suffixes (`C++`, `O-`), combining marks and letters used as names (`vitamin A`) are significant.
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from ata_integrations.evaluation.numbers import normalize_minus_signs, replace_number_words

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""Scripts in which a space does not delimit a word. Each character is a token."""
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}\p{{Katakana}}ー]]"
_ALPHANUMERIC = rf"[{_LETTER}\d]"
_UNIT = r"[\p{Sc}%‰°]"
_SUFFIX = rf"(?:\+\+|[\#♯♭]|[-+*](?!{_ALPHANUMERIC}|[-*]))"
_TOKEN = regex.compile(
    rf"""(?P<sign>(?<!{_ALPHANUMERIC}|[-)\]%°])-)?(?P<unit>\p{{Sc}}\ ?)?
         (?P<number>\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:\ ?\\?(?P<unit>{_UNIT})(?!\d))?
      | (?P<word>{_LETTER}+{_SUFFIX}?|[\p{{Katakana}}ー]+|[{_UNSPACED}]\p{{M}}*)
      | [<>=!]=|[\p{{S}}{_UNIT}/--[`|~]]
      | (?<=\S\ )\*(?=\ \S)|(?<={_ALPHANUMERIC})\*(?={_ALPHANUMERIC})""",
    regex.VERBOSE | regex.VERSION1,
)
_EMPHASIS = regex.compile(r"\*{2,}|(?<![\w*])\*(?=\S)([^*\n]*)\*")
_SUPERSCRIPT = regex.compile("[⁺⁻]?[⁰¹²³⁴-⁹]+")
_SYMBOL_SPELLINGS = str.maketrans(
    {"≤": "<=", "≥": ">=", "≠": "!=", "⁄": "/", "×": "*", "&": " and ", "♯": "#"}
)
_ARTICLE = regex.compile(
    r"""(?:(?i:an|the)|a|(?<=(?:^|[.!?:])[^\w\n]*)A)\ +["'“‘(\p{Sc}]?(?=\w)
    (?!(?i:and|or|but|because|since|as|if|is|was|are|has|would|seems)\b)""",
    regex.VERBOSE | regex.MULTILINE,
)
"""An article precedes a noun phrase. Inside a sentence, a capital `A` is a name."""
_UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")


class _Token(NamedTuple):
    text: str
    unit: str
    """The currency, percent or degree sign of a number."""
    is_article: bool

    def is_equivalent(self, other: _Token) -> bool:
        """A unit may be omitted on either side, but not replaced."""
        return self.text == other.text and len({self.unit, other.unit} - {""}) < 2


def contains_phrase(text: str, phrase: str, *, allow_negated: bool = True) -> bool:
    """Whether `phrase` occurs in `text`. With `allow_negated=False`, "not `phrase`" is skipped."""
    text_tokens, phrase_tokens = _tokenize_text(text), _tokenize_text(phrase)
    if not phrase_tokens:  # Punctuation only.
        return phrase in text
    content_tokens = _remove_articles(text_tokens)
    preceding_words = _find_preceding_words(content_tokens, _remove_articles(phrase_tokens))
    if phrase_tokens[0].is_article:  # "A major" must not match "C major".
        preceding_words = [word for word in preceding_words if not _is_letter_name(word)]
    if not preceding_words and len(phrase_tokens) > 1:  # "vitamin a helps" for "Vitamin A".
        preceding_words = _find_preceding_words(text_tokens, phrase_tokens)
    return any(allow_negated or word != "not" for word in preceding_words)


def split_words(text: str) -> list[str]:
    """Return the normalized words and numbers of `text`, without articles and symbols."""
    tokens = _remove_articles(_tokenize_text(text))
    return [token.text for token in tokens if any(map(str.isalnum, token.text))]


def count_words(words: Sequence[str]) -> float:
    """Count the output of `split_words`, with two characters per word in unspaced scripts."""
    return sum(0.5 if _UNSPACED_CHARACTER.match(word) else 1 for word in words)


def _tokenize_text(text: str) -> list[_Token]:
    text = unicodedata.normalize("NFKC", _SUPERSCRIPT.sub(r"^\g<0>", text))
    text = normalize_minus_signs(_EMPHASIS.sub(r"\1", text)).translate(_SYMBOL_SPELLINGS)
    text = regex.sub(r"(?<=\d),(?=\d{3})|(?<=\d)\.0+\b", "", replace_number_words(text))
    return [_create_token(match) for match in _TOKEN.finditer(text)]


def _create_token(match: regex.Match[str]) -> _Token:
    if number := match["number"]:
        digits = f"0{number}" if number.startswith(".") else number
        return _Token((match["sign"] or "") + digits, (match["unit"] or "").strip(), False)
    return _Token(match[0].casefold(), "", bool(_ARTICLE.match(match.string, match.start())))


def _remove_articles(tokens: list[_Token]) -> list[_Token]:
    return [token for token in tokens if not token.is_article]


def _find_preceding_words(tokens: list[_Token], phrase_tokens: list[_Token]) -> list[str]:
    """Return the token before each occurrence of `phrase_tokens`, or "" at index 0."""
    return [
        tokens[start - 1].text if start else ""
        for start in range(len(tokens) - len(phrase_tokens) + 1)
        if all(token.is_equivalent(tokens[start + n]) for n, token in enumerate(phrase_tokens))
    ]


def _is_letter_name(word: str) -> bool:
    """`s` is excluded, because it ends "it's" and possessives."""
    return bool(regex.fullmatch(r"[a-rt-z]\W*", word))
