"""Incremental detokenization."""

from collections.abc import Callable, Sequence

REPLACEMENT_CHAR = "\ufffd"
MAX_PENDING_TOKENS = 256
"""Output that is still invalid UTF-8 after this many tokens is emitted as it is."""


class Detokenizer:
    """Decodes each token with its predecessors, which can affect its leading whitespace.

    ``tokenizers.decoders.DecodeStream`` cannot replace this class. It has no flush, buffers invalid
    bytes without a limit, and with byte fallback raises on an invalid byte after a valid character.
    """

    def __init__(self, decode: Callable[[list[int]], str], context_ids: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context_ids, self._pending_ids = list(context_ids), list[int]()
        # With byte fallback, a partial character would corrupt all the byte tokens after it.
        while self._context_ids and decode(self._context_ids).startswith(REPLACEMENT_CHAR):
            del self._context_ids[0]

    def add_token(self, token_id: int) -> str:
        """Return the text that ``token_id`` completes; empty inside a multi-byte character."""
        self._pending_ids.append(token_id)
        text = self._decode_pending_tokens()
        if text.endswith(REPLACEMENT_CHAR) and len(self._pending_ids) < MAX_PENDING_TOKENS:
            return ""
        self._context_ids, self._pending_ids = self._pending_ids, []
        return text

    def flush(self) -> str:
        """Return the text of the buffered tokens, and clear the buffer."""
        text, self._pending_ids = self._decode_pending_tokens(), []
        return text

    def _decode_pending_tokens(self) -> str:
        context_length = len(self._decode(self._context_ids))
        return self._decode(self._context_ids + self._pending_ids)[context_length:]
