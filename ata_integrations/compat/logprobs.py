"""Log-probabilities in the format of OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Any

from ata_integrations.protocol.outputs import TokenLogprob


def serialize_logprobs(logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
    """Return the `logprobs` object of a choice."""
    content = [
        _serialize_token(entry) | {"top_logprobs": list(map(_serialize_token, entry.top_logprobs))}
        for entry in logprobs
    ]
    return {"content": content, "refusal": None}


def _serialize_token(entry: TokenLogprob) -> dict[str, Any]:
    is_partial_character = "\ufffd" in entry.token
    token_bytes = None if is_partial_character else list(entry.token.encode())
    return {"token": entry.token, "logprob": entry.logprob, "bytes": token_bytes}
