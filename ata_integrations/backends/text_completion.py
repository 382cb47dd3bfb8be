"""Continue a prompt as it is, without a chat template or steering."""

from collections import abc

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.engine.detokenizer import Detokenizer
from ata_integrations.engine.logprobs import decode_logprobs
from ata_integrations.engine.sampler import Sampler
from ata_integrations.engine.scheduler import Program
from ata_integrations.engine.sequence import Prediction, Sequence
from ata_integrations.errors import PromptTooLongError, RequestError
from ata_integrations.protocol.outputs import Answer, FinishReason, Report, TextDelta, TokenLogprob
from ata_integrations.protocol.request import Request
from ata_integrations.protocol.stream import Channel
from ata_integrations.utils.stop_filter import StopFilter

_CONTEXT_TOKEN_COUNT = 4


class TextCompletion:
    """Uses the sampling settings and stop strings of ``request``, and not its messages.

    Control tokens in a text ``prompt`` are parsed, as its author has applied any template.
    """

    def __init__(
        self,
        model: LoadedModel,
        prompt: str | abc.Sequence[int],
        request: Request,
        channel: Channel,
    ) -> None:
        self._model, self._channel = model, channel
        window = model.get_context_window(request)
        self.prompt_ids = _encode_prompt(model, prompt, window)
        self._max_count = min(request.max_tokens or window, window - len(self.prompt_ids))
        self._sampler = Sampler(request, model.generation_config)
        context_ids = self.prompt_ids[-_CONTEXT_TOKEN_COUNT:]
        self._detokenizer = Detokenizer(model.chat_template.decode, context_ids)
        self._stop_filter = StopFilter(request.stop)
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._token_count = 0
        self._finish_reason: FinishReason = "length"

    def run_program(self) -> Program:
        """Generate the text, and send its deltas and the ``Answer``."""
        yield [
            Sequence(
                list(self.prompt_ids),
                self._select_tokens,
                sampler=self._sampler,
                max_model_len=len(self.prompt_ids) + self._max_count,
            )
        ]
        if not self._stop_filter.is_stopped:
            text = self._stop_filter.add_text(self._detokenizer.flush())
            self._send_text(text + self._stop_filter.flush())
        report = Report(kind="none", mode="off", subtasks=[], notes=[])
        usage = len(self.prompt_ids), self._token_count
        logprobs = None if self._sampler.top_logprob_count is None else tuple(self._logprobs)
        text = "".join(self._texts)
        self._channel.send(Answer(text, (), self._finish_reason, *usage, report, logprobs=logprobs))

    def _select_tokens(self, prediction: Prediction) -> list[int]:
        token_id, template = prediction.token_id, self._model.chat_template
        self._token_count += 1
        is_eos = token_id in self._model.eos_token_ids
        if not is_eos and self._sampler.logprobs:
            self._logprobs.append(decode_logprobs(template, token_id, self._sampler.logprobs))
        if not is_eos and token_id not in template.special_token_ids:
            self._send_text(self._stop_filter.add_text(self._detokenizer.add_token(token_id)))
        if is_eos or self._stop_filter.is_stopped:
            self._finish_reason = "stop"
            return []
        return [token_id] if self._token_count < self._max_count else []

    def _send_text(self, text: str) -> None:
        if text:
            self._texts.append(text)
            self._channel.send(TextDelta(text))


def _encode_prompt(model: LoadedModel, prompt: str | abc.Sequence[int], window: int) -> list[int]:
    template = model.chat_template
    too_long_message = (
        f"The prompt and one output token exceed the context window of {window} tokens."
    )
    if isinstance(prompt, str):
        if template.is_over_token_limit(prompt, window):
            raise PromptTooLongError(too_long_message)
        plain_ids = template.encode(prompt)
        has_bos = plain_ids[:1] == [model.tokenizer.bos_token_id]
        prompt = plain_ids if has_bos else template.backend_tokenizer.encode(prompt).ids
    if not prompt:
        raise RequestError("The prompt is empty.")
    if len(prompt) >= window:
        raise PromptTooLongError(too_long_message)
    model.validate_token_ids(prompt, "prompt")
    return list(prompt)
