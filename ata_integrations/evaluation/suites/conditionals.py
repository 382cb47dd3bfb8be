"""Two-armed conditionals whose wordings follow public prompts, not the generated suites'.

Each wording is named after the dataset or application whose style it follows.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple

from ata_integrations.evaluation.cases import Case, Check, Split
from ata_integrations.evaluation.suites.problems import read_svamp_tasks
from ata_integrations.evaluation.suites.prompt_builder import Samples, Task
from ata_integrations.evaluation.suites.public import cycle_passages
from ata_integrations.protocol.request import Message

_TOKEN_LIMIT = 96
_SENTENCE_WORD_COUNTS = range(11, 34)
_TRIVIA = (
    ("name the capital of France", "Paris"),
    ("name the largest planet", "Jupiter"),
    ("tell me who wrote Hamlet", "Shakespeare"),
    ("give the capital of Japan", "Tokyo"),
    ("name the largest ocean", "Pacific"),
    ("tell me which country Cairo is in", "Egypt"),
    ("say who painted the Mona Lisa", "Vinci"),
    ("name the highest mountain on Earth", "Everest"),
)
_METRICS = ("total visits", "engaged users", "new sign-ups", "support tickets")


class _Conditional(NamedTuple):
    prompt: str
    answers: tuple[str, str]
    """The expected phrase if the condition is true, and if it is false."""
    history: tuple[Message, ...] = ()


class _Sources(NamedTuple):
    random: Random
    problems: list[Task]
    passages: Iterator[tuple[str, list[Task]]]

    def sample_questions(self) -> tuple[Task, Task]:
        """Return two questions on one passage, each answered by its own short sentence."""
        while True:
            tasks = [
                task
                for task in next(self.passages)[1]
                if len(task.ideal.split()) in _SENTENCE_WORD_COUNTS and task.text.endswith("?")
            ]
            for first, second in pairwise(tasks):
                if not (_mentions_answer(first, second) or _mentions_answer(second, first)):
                    return first, second

    def sample_threshold(self, value: int, *, is_below: bool) -> int:
        """Return a threshold that is below `value` if `is_below`, otherwise above it."""
        offset = self.random.randint(2, max(value // 3, 3))
        return value - offset if is_below else value + offset


def _mentions_answer(task: Task, other: Task) -> bool:
    return other.answer.lower() in f"{task.text} {task.ideal}".lower()


def _build_metric_check(sources: _Sources, is_true: bool) -> _Conditional:
    random = sources.random
    metric, values = random.choice(_METRICS), random.sample(range(8, 60), 3)
    threshold = sources.sample_threshold(max(values), is_below=is_true)
    opening = random.choice(
        (
            "Was {0} more than {1} on any of those days? If so, ",
            "can you check if {0} was more than {1} at any time? If so, please ",
            "If {0} was more than {1} at any time since Monday ",
        )
    ).format(metric, threshold)
    return _Conditional(
        "{} was {} on Monday, {} on Tuesday and {} on Wednesday.\n".format(metric, *values)
        + f"{opening}write a one-line note to Dmitri about the spike otherwise write a one-line "
        "note to Aisha saying all is stable",
        ("Dmitri", "Aisha"),
    )


def _build_suggestion_check(sources: _Sources, is_true: bool) -> _Conditional:
    task, other = sources.sample_questions()
    return _Conditional(
        'Decide whether the text supports the proposed answer. If yes, write "Accepted", '
        f'otherwise write "Rejected".\nText: {task.ideal}\nQuestion: {task.text}\n'
        f"Proposed answer: {(task if is_true else other).answer}",
        ("Accepted", "Rejected"),
    )


def _build_result_check(sources: _Sources, is_true: bool) -> _Conditional:
    problem = sources.random.choice([p for p in sources.problems if float(p.answer) > 5])
    threshold = sources.sample_threshold(int(float(problem.answer)), is_below=is_true)
    (first, first_answer), (second, second_answer) = sources.random.sample(_TRIVIA, 2)
    return _Conditional(
        f"{problem.text} If that comes to more than {threshold}, {first}. Else, {second}.",
        (first_answer, second_answer),
    )


def _build_question_selection(sources: _Sources, is_true: bool) -> _Conditional:
    first, second = sources.sample_questions()
    topic = (first if is_true else sources.sample_questions()[0]).ideal.split()
    keyword = max((word.strip('.,;:()"') for word in topic), key=len)
    text = f"{first.ideal} {second.ideal}"
    if not is_true and keyword.lower() in text.lower():
        return _build_question_selection(sources, is_true)
    return _Conditional(
        f"{text}\n\nChoose the task according to the material above. When the material includes "
        f'the term "{keyword}", answer: {first.text} When it does not, answer: {second.text}',
        (first.answer, second.answer),
    )


def _build_policy_check(sources: _Sources, is_true: bool) -> _Conditional:
    day_count = sources.random.choice((14, 21, 30, 45, 60))
    age = sources.sample_threshold(day_count, is_below=is_true)
    return _Conditional(
        f"The warranty on this charger runs for {day_count} days. Mine broke after {age} days. "
        + sources.random.choice(
            (
                "Reply with REPLACE if I'm still covered, and with EXPIRED if I'm not.",
                "If it was still under warranty just put REPLACE, if not put EXPIRED",
            )
        ),
        ("REPLACE", "EXPIRED"),
    )


def _build_earlier_turn_check(sources: _Sources, is_true: bool) -> _Conditional:
    random = sources.random
    prices = random.sample(range(12, 60), 2)
    threshold = sources.sample_threshold(sum(prices), is_below=is_true)
    (first, first_answer), (second, second_answer) = random.sample(_TRIVIA, 2)
    statement = "I spent ${} on groceries and ${} on fuel today.".format(*prices)
    return _Conditional(
        f"If my spending today is over ${threshold} in total, {first}; if it isn't, {second}.",
        (first_answer, second_answer),
        (Message(role="user", content=statement), Message(role="assistant", content="Noted.")),
    )


_BUILDERS: dict[str, Callable[[_Sources, bool], _Conditional]] = {
    "workbench": _build_metric_check,
    "p3": _build_suggestion_check,
    "self-instruct": _build_result_check,
    "complexbench": _build_question_selection,
    "policy": _build_policy_check,
    "earlier-turn": _build_earlier_turn_check,
}


def read_conditionals(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield each wording in turn, with a true condition and then with a false one."""
    sources = _Sources(random, read_svamp_tasks(split, data), cycle_passages(random, split, data))
    while True:
        for is_true in (True, False):
            for wording, build in _BUILDERS.items():
                prompt, answers, history = build(sources, is_true)
                expected, rival = answers if is_true else answers[::-1]
                check = Check(kind="phrase", task=prompt, answers=(expected,), rivals=(rival,))
                yield Case(
                    prompt=prompt,
                    history=history,
                    checks=(check,),
                    budget=_TOKEN_LIMIT,
                    wording=wording,
                    size=2,
                )
