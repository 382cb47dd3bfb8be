"""The real engine on the tiny model, with only the model's predictions scripted."""

from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.backends.token_processor import TokenProcessor
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure
from tests.scripted_engine import wait_until_idle

ASSISTANT_HEADER = "<|im_start|>assistant\n"
SUPPORT_PROBE = "Do the passages"
ENDLESS_REPLY = "la" * 2000


class ScriptedModel:
    """Answers with ``replies[key]`` for the first key in the last user message.

    ``probabilities[key]`` is that of the first option, for the first key in a probe's last line.
    """

    def __init__(self, model, monkeypatch):
        self.model, self.replies, self.probabilities, self.regrets = model, {}, {}, []
        self.generations, self.probes = [], []
        """The generations that answer sub-tasks, and the requests of the classifications."""
        select_tokens, create_processor = TokenProcessor._select_tokens, TokenProcessor.__init__

        def record_request(processor, loaded_model, generation, *arguments):
            self.generations += [generation] if generation.step_indices else []
            create_processor(processor, loaded_model, generation, *arguments)

        def select_scripted_tokens(processor, _):
            if processor.generation.is_probe and processor.generation.request.response_schema:
                return []  # The model writes no search query.
            return select_tokens(processor, self.predict_token(processor.sequence.token_ids))

        monkeypatch.setattr(TokenProcessor, "__init__", record_request)
        monkeypatch.setattr(TokenProcessor, "_select_tokens", select_scripted_tokens)
        monkeypatch.setattr(EngineBackend, "classify_options", self.classify_options)
        monkeypatch.setattr(EngineBackend, "compute_regrets", self.compute_regrets)

    @property
    def requests(self):
        return [generation.request for generation in self.generations]

    @property
    def prompts(self):
        """The last user message of each generation that answers a sub-task."""
        return [request.user_text for request in self.requests]

    def submit_markup(self, markup, extra_messages=(), **settings):
        annotation = Annotation.parse(markup)
        turns = [*annotation.history, ("user", annotation.text)]
        messages = [{"role": role, "content": content} for role, content in turns]
        structure = build_structure(annotation.text, annotation.tags)
        return self.model.submit([*messages, *extra_messages], structure=structure, **settings)

    def answer_markup(self, markup, **settings):
        return self.submit_markup(markup, **settings).result()

    def predict_token(self, token_ids):
        tokenizer = self.model.engine.tokenizer
        prompt, _, output = tokenizer.decode(token_ids).rpartition(ASSISTANT_HEADER)
        message = prompt.rpartition("user\n")[2]
        reply = next((text for key, text in self.replies.items() if key in message), "Fine.")
        rest = reply[len(output) :] if reply.startswith(output) else ""
        return tokenizer.encode(rest[0])[0] if rest else tokenizer.eos_token_id

    def classify_options(self, request, options):
        self.probes.append(request)
        yield from ()
        question = request.user_text.rpartition("\n")[2]
        probability = next((p for key, p in self.probabilities.items() if key in question), 0.5)
        return [probability, 1 - probability]

    def compute_regrets(self, request, text):
        yield from ()
        return self.regrets


def get_statuses(answer):
    return [subtask["status"] for subtask in answer.report["subtasks"]]


def assert_generation_stops(scripted):
    """Assert that the engine becomes idle before any `ENDLESS_REPLY` has reached a limit."""
    wait_until_idle(scripted.model.engine)
    assert scripted.generations
    assert not any(generation.is_finished for generation in scripted.generations)
