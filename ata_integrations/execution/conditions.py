"""Evaluating the conditions of a branch, and checking the output that follows a decision."""

from collections.abc import Callable, Sequence

from ata_integrations.execution.backend import Backend, Program, gather_programs
from ata_integrations.execution.conversation import (
    append_prefill,
    append_turn,
    create_probe,
    replace_user_text,
)
from ata_integrations.execution.generation import Generation
from ata_integrations.protocol.request import Request
from ata_integrations.structure.segmenter import is_question

MIN_OPTION_MASS = 0.2
"""If the options together are less probable than this, the model did not answer the question."""
MAX_DIRECT_FALSE, MIN_DIRECT_TRUE = 0.15, 0.9
"""Between these probabilities of a direct answer, the model reasons and answers again."""
REASONING_PREFILL = "Let's check."
MAX_REASONING_TOKENS = 40
MIN_REVERSAL_PROBABILITY = 0.75
"""A less probable answer that contradicts the direct one leaves the condition undecided."""
MIN_DECISION_PROBABILITY = 0.55
CHECKED_TOKEN_COUNT = 32
MAX_MEAN_REGRET = 0.55
MIN_AVERAGED_TOKEN_COUNT = 16
"""A shorter output is averaged over this many tokens, so one unusual word does not reject it."""


def select_arms(
    conditions: Sequence[str | None], evaluate: Callable[[str], Program[float]]
) -> Program[list[int]]:
    """Return the arms that may apply: one, none, or several if the model is unsure.

    ``evaluate`` gives the probability of a condition. A condition of ``None`` means "otherwise".
    """
    indices = [index for index, condition in enumerate(conditions) if condition]
    results = yield from gather_programs(map(evaluate, filter(None, conditions)))
    probabilities = dict(zip(indices, results, strict=True))
    possible = [n for n in indices if probabilities[n] > 1 - MIN_DECISION_PROBABILITY]
    if not possible:
        return [index for index, condition in enumerate(conditions) if not condition]
    best, *others = sorted(possible, key=probabilities.__getitem__, reverse=True)
    is_clear = probabilities[best] >= MIN_DECISION_PROBABILITY and not others
    return [best] if is_clear else list(range(len(conditions) + 1))


def evaluate_condition(backend: Backend, context: Request, condition: str) -> Program[float]:
    """Return the probability that ``condition`` holds. If unsure, the model reasons first.

    ``context`` is the conversation without the branch.
    """
    question, options = f"True or False: {condition}.", ("True", "False")
    open_question = f"Is it true that {condition}?"
    if is_question(condition):
        question, options = f"{condition} Answer Yes or No.", ("Yes", "No")
        open_question = condition
    probability = yield from classify_binary(backend, _append_question(context, question), options)
    if not MAX_DIRECT_FALSE < probability < MIN_DIRECT_TRUE:
        return probability
    probe = _append_question(context, open_question)
    reasoning = Generation(append_prefill(probe, REASONING_PREFILL), is_probe=True)
    yield from backend.generate_text(reasoning)
    probe = append_turn(probe, REASONING_PREFILL + reasoning.text, f"So, {question}")
    revised = yield from classify_binary(backend, probe, options, default=probability)
    is_reversed = (revised > 0.5) != (probability > 0.5)
    return 0.5 if is_reversed and max(revised, 1 - revised) < MIN_REVERSAL_PROBABILITY else revised


def classify_binary(
    backend: Backend, probe: Request, options: tuple[str, str], default: float = 0.5
) -> Program[float]:
    """Return the first option's share of the two, or ``default`` if the reply is neither."""
    first, second = yield from backend.classify_options(probe, options)
    return first / (first + second) if first + second >= MIN_OPTION_MASS else default


def is_plausible(backend: Backend, original: Request, text: str) -> Program[bool]:
    """Whether the unmodified model could have started its reply to ``original`` with ``text``."""
    regrets = (yield from backend.compute_regrets(original, text))[:CHECKED_TOKEN_COUNT]
    return sum(regrets) <= MAX_MEAN_REGRET * max(len(regrets), MIN_AVERAGED_TOKEN_COUNT)


def _append_question(context: Request, question: str) -> Request:
    text = f"{context.user_text.strip()}\n\n{question}".lstrip()
    return replace_user_text(create_probe(context, MAX_REASONING_TOKENS), text)
