import contextlib
import time

import pytest

from ata_integrations.errors import StructureLimitError
from ata_integrations.structure import identify
from ata_integrations.structure.limits import MAX_CHARACTERS, MAX_SUBTASKS


def make_question_list(count):
    return "\n".join(f"{n}. What is {n} + 1?" for n in range(1, count + 1))


def test_prompt_at_limit_is_accepted():
    assert len(identify(make_question_list(MAX_SUBTASKS)).leaves()) == MAX_SUBTASKS


@pytest.mark.parametrize(
    ("make_prompt", "message"),
    [
        (lambda: "a" * (MAX_CHARACTERS + 1), "characters"),
        (lambda: make_question_list(MAX_SUBTASKS + 1), "sub-tasks"),
        (lambda: make_question_list(900), "sub-tasks"),
    ],
)
def test_prompt_over_limit_raises_error_naming_limit(make_prompt, message):
    with pytest.raises(StructureLimitError, match=message):
        identify(make_prompt())


def test_request_over_limit_is_unsteered_with_note(tiny):
    answer = tiny.submit("Why? " * (MAX_SUBTASKS + 1), max_tokens=2).result()
    assert answer.report["mode"] == "off"
    assert any("sub-tasks" in note for note in answer.report["notes"])


@pytest.mark.parametrize(
    "fragment",
    [
        "The ferry left at nine, and it was late. ",
        "1. x?\n",
        "- item\n",
        "If a, do b. Otherwise, do c. ",
        "and ",
        ",",
        "?",
        "*",
        "a) b) ",
        "<a>",
        "```\n",
        "a",
        " ",
        "\n",
        '"(',
        "Context:\n",
        "如果下雨，",
    ],
)
def test_identification_time_is_linear_in_prompt_length(fragment):
    def measure_cpu_seconds(character_count):
        text = fragment * (character_count // len(fragment)) + "\n\nWho wrote Emma? Who wrote Dune?"
        start = time.process_time()
        with contextlib.suppress(StructureLimitError):
            identify(text)
        return time.process_time() - start

    # A garbage collection or another process can slow a single attempt.
    assert any(
        measure_cpu_seconds(64_000) < 20 * measure_cpu_seconds(8_000) + 0.05 for _ in range(3)
    )
