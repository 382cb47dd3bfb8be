"""What the model is asked during retrieval: to write queries, and to judge passages and replies."""

import json
import re
from collections.abc import Sequence

from pydantic import BaseModel, Field, ValidationError

from ata_integrations.execution.backend import Backend, Program
from ata_integrations.execution.conditions import classify_binary
from ata_integrations.execution.conversation import create_probe, replace_user_text
from ata_integrations.execution.generation import Generation
from ata_integrations.protocol.request import Message, Request

MIN_REFUSAL_PROBABILITY = 0.2
"""Small models give a refusal about 0.3, and an answer less than 0.1."""
MAX_QUERY_COUNT = 3
MAX_QUERY_TOKENS = 128
MAX_FEEDBACK_WORD_COUNT = 16
MAX_TURN_COUNT, MAX_TURN_LENGTH = 6, 600
"""The limits on the conversation from which a follow-up is resolved."""

type _Examples = Sequence[tuple[str, str]]


class _Rewrite(BaseModel, extra="forbid"):
    question: str


class _Decomposition(BaseModel, extra="forbid"):
    steps: list[str] = Field(max_length=MAX_QUERY_COUNT)


_REWRITE_INSTRUCTION = (
    "Rewrite the last question so that it is clear without the conversation: replace each pronoun "
    "with what it refers to. Keep its language. Do not answer it. Reply in JSON."
)
_REWRITE_EXAMPLES = [
    (f"user: {question}\nassistant: {answer}\nLast question: {last}", json.dumps({"question": new}))
    for question, answer, last, new in [
        ("Who chairs the board?", "Ana Ruiz.", "Where did she study?", "Where did Ana Ruiz study?"),
        ("Is the X2 waterproof?", "Yes.", "What does it weigh?", "What does the X2 weigh?"),
        ("Who painted Irises?", "Van Gogh.", "What is a tariff?", "What is a tariff?"),
        ("How big is Malta?", "316 km².", "And Cyprus?", "How big is Cyprus?"),
    ]
]
_DECOMPOSITION_INSTRUCTION = (
    "Split the question into the simple questions that must be looked up. Write #1 for the answer "
    "to the first. If one look-up is enough, give no steps. Keep its language. Reply in JSON."
)
_DECOMPOSITION_EXAMPLES = [
    (question, json.dumps({"steps": steps}))
    for question, *steps in [
        ("Who leads the firm that makes Zorex?", "Which firm makes Zorex?", "Who leads #1?"),
        ("Is Mount Kea higher than Pico?", "How high is Mount Kea?", "How high is Pico?"),
        ("What was the main cause of the strike in 1926?",),
        ("Where did the author of Red Dust die?", "Who wrote Red Dust?", "Where did #1 die?"),
        ("How many players does a polo team have?",),
        ("Which opened first, Elm Hall or Bay Inn?", "When did Elm Hall open?",
         "When did Bay Inn open?"),
    ]
]  # fmt: skip
_REFUSAL_INSTRUCTION = (
    "Label each reply: Unknown if it says that information is missing, else Fact."
)
_REFUSAL_EXAMPLES = [
    ("The text does not mention the price.", "Unknown"),
    ("No, it is not open on Sundays.", "Fact"),
    ("The bridge was built in 1931.", "Fact"),
    ("I cannot tell who wrote it.", "Unknown"),
    ("Oslo", "Fact"),
    ("The passages do not answer this question.", "Unknown"),
    ("The team does not play in winter.", "Fact"),
    ("That information is not provided.", "Unknown"),
]


def fill_references(question: str, answers: Sequence[str]) -> str:
    """Replace ``#1`` with the first of ``answers``, and so on. A later number is left as it is."""
    values = {f"#{number}": answer.rstrip(".") for number, answer in enumerate(answers, 1)}
    return re.sub(r"#\d+", lambda match: values.get(match[0], match[0]), question)


def has_added_word(rewritten: str, question: str, source: str) -> bool:
    """Whether ``rewritten`` adds to ``question`` a number or a long word from ``source``."""
    words = re.findall(r"\d+|\w{4,}", rewritten.casefold())
    return any(word in source.casefold() and word not in question.casefold() for word in words)


def build_feedback_queries(question: str, passage: str) -> list[str]:
    """Return queries for what ``passage``, the best hit, leaves open; no model is involved.

    The words of ``question`` that it lacks find the other side of a comparison. With its own
    capitalized words they find the second hop.
    """
    question_words, passage_words = re.findall(r"\w+", question), re.findall(r"\w+", passage)
    common = {*map(str.casefold, question_words)} & {*map(str.casefold, passage_words)}
    missing = [word for word in question_words if word.casefold() not in common]
    names = [word for word in passage_words if word[0].isupper() and word.casefold() not in common]
    queries = " ".join(missing), " ".join(missing + names[:MAX_FEEDBACK_WORD_COUNT])
    return list(queries) if missing and common else []


class QueryWriter:
    """Runs the generations that the reply does not show, and counts their tokens."""

    def __init__(self, backend: Backend, request: Request) -> None:
        self._backend, self._probe = backend, create_probe(request, MAX_QUERY_TOKENS)
        self.input_token_count = self.output_token_count = 0

    def rewrite_question(self, question: str, turns: Sequence[Message]) -> Program[str]:
        """Return ``question`` with its references to ``turns`` resolved, or ``""`` on failure."""
        lines = [f"{m.role}: {m.content[:MAX_TURN_LENGTH]}" for m in turns[-MAX_TURN_COUNT:]]
        text = "\n".join([*lines, f"Last question: {question}"])
        request = self._build_request(_REWRITE_INSTRUCTION, _REWRITE_EXAMPLES, text)
        result = yield from self._generate_object(request, _Rewrite)
        return result.question.strip() if result else ""

    def decompose_question(self, question: str) -> Program[list[str]]:
        """Return two or more simpler questions, or none. ``#1`` is the first one's answer."""
        request = self._build_request(_DECOMPOSITION_INSTRUCTION, _DECOMPOSITION_EXAMPLES, question)
        result = yield from self._generate_object(request, _Decomposition)
        steps = list(dict.fromkeys(filter(None, map(str.strip, result.steps if result else ()))))
        is_ordered = all(
            int(number) <= index
            for index, step in enumerate(steps)
            for number in re.findall(r"#(\d)\b", step)
            if f"#{number}" not in question
        )
        return steps if len(steps) > 1 and is_ordered and question not in steps else []

    def estimate_support(self, request: Request, question: str) -> Program[float]:
        """Return the probability that the passages in ``request`` answer ``question``."""
        check = f'Do the passages state the answer to "{question}"? Answer Yes or No.'
        probe = replace_user_text(create_probe(request), f"{request.user_text}\n\n{check}")
        return (yield from classify_binary(self._backend, probe, ("Yes", "No"), default=1))

    def is_refusal(self, reply: str) -> Program[bool]:
        """Whether ``reply`` says that it has no answer."""
        text = reply[:MAX_TURN_LENGTH]
        probe = self._build_request(_REFUSAL_INSTRUCTION, _REFUSAL_EXAMPLES, text)
        probability = yield from classify_binary(self._backend, probe, ("Unknown", "Fact"), 0)
        return probability >= MIN_REFUSAL_PROBABILITY

    def generate_draft(self, request: Request, max_tokens: int) -> Program[str]:
        """Return the greedy, unconstrained answer to ``request``."""
        return (yield from self._generate_text(create_probe(request, max_tokens)))

    def _build_request(self, instruction: str, examples: _Examples, text: str) -> Request:
        messages = [Message(role="system", content=instruction)]
        for question, answer in examples:
            messages.append(Message(role="user", content=question))
            messages.append(Message(role="assistant", content=answer))
        messages.append(Message(role="user", content=text))
        return self._probe.model_copy(update={"messages": tuple(messages)})

    def _generate_object[T: BaseModel](self, request: Request, cls: type[T]) -> Program[T | None]:
        request = request.model_copy(update={"response_schema": cls.model_json_schema()})
        text = yield from self._generate_text(request)
        try:  # A chat model may ignore the schema, or put the object in a code block.
            return cls.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
        except ValidationError:
            return None

    def _generate_text(self, request: Request) -> Program[str]:
        generation = Generation(request, is_probe=True)
        yield from self._backend.generate_text(generation)
        self.input_token_count += self._backend.count_prompt_tokens(request)
        self.output_token_count += generation.token_count
        return generation.text.strip()
