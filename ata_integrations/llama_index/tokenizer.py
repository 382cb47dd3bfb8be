"""Make LlamaIndex count tokens with the tokenizer of `Settings.llm`."""

from collections.abc import Callable
from functools import partial

import llama_index.core
from llama_index.core import Settings


class _InstalledTokenizer(partial[list[int]]):
    """Marks a tokenizer that this module set and may therefore replace."""


def install_default_tokenizer(llm: object, encode: Callable[[str], list[int]]) -> None:
    """Set `Settings.tokenizer` to `encode` if `llm` is `Settings.llm` and the user has set none.

    Synthesizers read the model's metadata and then the global tokenizer. With the default one,
    OpenAI's, they would pack more passages into a prompt than fit the context window.
    """
    if Settings._llm is llm and _is_replaceable(llama_index.core.global_tokenizer):
        Settings.tokenizer = _InstalledTokenizer(encode)


def _is_replaceable(tokenizer: object) -> bool:
    is_default = isinstance(tokenizer, partial) and tokenizer.keywords == {"allowed_special": "all"}
    return tokenizer is None or is_default or isinstance(tokenizer, _InstalledTokenizer)
