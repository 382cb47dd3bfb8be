"""Our engine as a `Backend`. Its jobs are sequences, and its driver is the `Scheduler`."""

from collections import abc
from collections.abc import Callable, Mapping

from ata_integrations.backends import validation
from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.backends.token_processor import TokenProcessor
from ata_integrations.engine.chat_template import Prompt
from ata_integrations.engine.sequence import Prediction, Sequence
from ata_integrations.errors import ModelError
from ata_integrations.execution.backend import Program
from ata_integrations.execution.generation import Generation
from ata_integrations.formats import ReplyFormat
from ata_integrations.protocol.request import Request
from ata_integrations.steering.steerer import Steerer
from ata_integrations.utils.ranges import Range

type GetSteerer = Callable[[Generation, Prompt], Steerer]


class EngineBackend:
    """Serves one request. ``forced_ids`` replace the sampled tokens of each answer."""

    def __init__(
        self,
        model: LoadedModel,
        create_steerer: GetSteerer,
        forced_ids: abc.Sequence[int] | None = None,
    ) -> None:
        self.model, self._create_steerer, self._forced_ids = model, create_steerer, forced_ids
        self.supports_masks = model.fallback_reason is None
        self._formats: dict[int, tuple[Request, ReplyFormat]] = {}
        self._prompts: dict[tuple[int, tuple[Range, ...]], Prompt] = {}
        self._processors: dict[Generation, TokenProcessor] = {}

    def get_format(self, request: Request) -> ReplyFormat:
        """Return the format of ``request``, which is built once."""
        if id(request) not in self._formats:  # The stored reference keeps its id unique.
            self._formats[id(request)] = request, self.model.formats.build_format(request)
        return self._formats[id(request)][1]

    def render_prompt(self, request: Request, ranges: Mapping[int, Range] | None = None) -> Prompt:
        """Tokenize ``request``, with the positions of ``ranges`` of its last user message."""
        reply_format, model = self.get_format(request), self.model
        key = id(request), tuple((ranges or {}).values())
        if key in self._prompts:
            return self._prompts[key]
        turns, index = reply_format.messages, reply_format.user_index
        shift = 0 if index is None else turns[index]["content"].rfind(request.user_text)
        spans = [(start + shift, end + shift) for start, end in key[1]]
        prompt = model.chat_template.render(
            turns,
            reply_format.tools,
            index,
            spans,
            continue_final_message=request.has_prefill,
            options=reply_format.template_options,
        )
        if (token_id := max(prompt.tokens)) >= model.vocab_size:  # Fatal to a CUDA context.
            raise ModelError(
                f"The tokenizer does not match the model {model.name}: token id {token_id} is "
                f"out of range for vocab_size={model.vocab_size}."
            )
        self._prompts[key] = self._prompts[id(request), ()] = prompt
        return prompt

    def validate_request(self, request: Request) -> Request:
        """Check all that needs no rendering, and default ``max_tokens`` to ``max_new_tokens``."""
        model = self.model
        if request.max_tokens is None and self._forced_ids is None:
            max_tokens = model.generation_config.max_new_tokens
            request = request.model_copy(update={"max_tokens": max_tokens})
        validation.validate_prompt_text(request, model)
        model.validate_token_ids(request.logit_bias or (), "logit_bias")
        self.get_format(request)  # Raises for an invalid tool or schema.
        return request

    def prepare_request(self, request: Request) -> Request:
        request = self.validate_request(request)
        window = self.model.get_context_window(request)
        validation.validate_prompt_length(self.count_prompt_tokens(request), window)
        return request

    def count_tokens(self, text: str) -> int:
        return len(self.model.chat_template.encode(text))

    def count_prompt_tokens(self, request: Request) -> int:
        return len(self.render_prompt(request).tokens)

    def generate_text(self, generation: Generation) -> Program[None]:
        if processor := self._processors.get(generation):
            processor.sequence.is_finished = False
            processor.sequence.observed_token_count = processor.sequence.computed_token_count
        else:
            prompt = self.render_prompt(generation.request, generation.step_ranges)
            if len(prompt.tokens) >= self.model.get_context_window(generation.request):
                generation.cancel()
                return
            processor = self._processors[generation] = TokenProcessor(
                self.model,
                generation,
                self.get_format(generation.request),
                prompt,
                self._create_steerer(generation, prompt),
                None if generation.is_probe else self._forced_ids,
            )
        yield [processor.sequence]

    def classify_options(
        self, request: Request, options: abc.Sequence[str]
    ) -> Program[list[float]]:
        encode, probabilities = self.model.chat_template.encode, [0.0] * len(options)

        def read_probabilities(prediction: Prediction) -> list[int]:
            distribution = prediction.logits.softmax(-1)
            for index, option in enumerate(options):
                token_ids = list({encode(form)[0] for form in (option, option.lower())})
                probabilities[index] = float(distribution[token_ids].sum())
            return []

        yield from self._run_probe(self.render_prompt(request).tokens, read_probabilities)
        return probabilities

    def compute_regrets(self, request: Request, text: str) -> Program[list[float]]:
        token_ids, regrets = self.model.chat_template.encode_continuation(text), list[float]()

        def force_token(prediction: Prediction) -> list[int]:
            token_id = token_ids[len(regrets)]
            regrets.append(float(prediction.logits.max() - prediction.logits[token_id]))
            return [token_id] if len(regrets) < len(token_ids) else []

        if token_ids and self._forced_ids is None:
            yield from self._run_probe(self.render_prompt(request).tokens, force_token, token_ids)
        return regrets

    def _run_probe(
        self,
        prompt_ids: list[int],
        select_tokens: Callable[[Prediction], list[int]],
        forced_ids: abc.Sequence[int] = (),
    ) -> Program[None]:
        """Run an unsteered sequence, unless it exceeds the context window or the KV cache."""
        max_length = min(self.model.context_window, self.model.runner.kv_cache.max_slots)
        if len(prompt_ids) + len(forced_ids) < max_length:
            yield [
                Sequence(
                    list(prompt_ids), select_tokens, forced_ids=[*prompt_ids, *forced_ids[:-1]]
                )
            ]
