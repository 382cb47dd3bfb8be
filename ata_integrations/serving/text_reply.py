"""Serialization of engine events as OpenAI text completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ata_integrations.protocol.outputs import Answer, Event, TextDelta
from ata_integrations.serving.base_reply import BaseReply, JsonObject


class TextReply(BaseReply):
    """With ``echo``, the text of each choice starts with its item of ``prompt_texts``."""

    ID_PREFIX, COMPLETION_TYPE, CHUNK_TYPE = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model_id: str, choices_per_prompt: int, prompt_texts: Sequence[str], *, echo: bool
    ) -> None:
        super().__init__(model_id, choices_per_prompt)
        self._prompt_texts, self._echo = prompt_texts, echo

    def build_first_chunk(self, index: int) -> JsonObject:
        """Return the chunk that starts choice ``index``."""
        return self._build_chunk(index, self._get_prompt_text(index) if self._echo else "")

    def build_chunks(self, index: int, event: Event) -> Iterator[JsonObject]:
        """Yield the chunks that represent ``event`` of choice ``index``."""
        if isinstance(event, TextDelta):
            yield self._build_chunk(index, event.text)
        elif isinstance(event, Answer):
            yield self._wrap_choices([self._build_choice(index, event) | {"text": ""}])

    def _build_choice(self, index: int, answer: Answer) -> JsonObject:
        prompt_text = self._get_prompt_text(index)
        return {
            "index": index,
            "text": prompt_text + answer.text if self._echo else answer.text,
            "logprobs": _serialize_logprobs(answer, len(prompt_text)),
            "finish_reason": answer.finish_reason,
        }

    def _build_chunk(self, index: int, text: str) -> JsonObject:
        choice = {"index": index, "text": text, "logprobs": None, "finish_reason": None}
        return self._wrap_choices([choice])

    def _get_prompt_text(self, index: int) -> str:
        return self._prompt_texts[index // self._choices_per_prompt]


def _serialize_logprobs(answer: Answer, prompt_length: int) -> JsonObject | None:
    if (entries := answer.logprobs) is None:
        return None
    tokens = [entry.token for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry.logprob for entry in entries],
        # The sampled token is always listed.
        "top_logprobs": [
            {top.token: top.logprob for top in (*entry.top_logprobs, entry)} for entry in entries
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=prompt_length))[:-1],
    }
