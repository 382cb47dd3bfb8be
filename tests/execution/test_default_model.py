"""Kinds of prompt that isolation or the removal of an arm could harm, with the real tagger."""

import pytest

from ata_integrations import LocalModel
from ata_integrations.execution.identification import identify_request
from ata_integrations.planning.planner import build_plan
from ata_integrations.planning.prompt_view import build_view
from ata_integrations.protocol.request import Request
from ata_integrations.structure.annotations import Annotation
from tests.prompts import parse_structure

pytestmark = pytest.mark.slow

PROBLEMS = [
    "A baker made 48 rolls and sold 19 of them. How many rolls are left?",
    "A bus has 12 rows with 4 seats in each row. How many seats does the bus have?",
    "Nina reads 15 pages every evening. How many pages does she read in 6 evenings?",
]
QUESTIONS = "1. What is the longest river in Asia?\n2. Who composed The Magic Flute?"


def plan_conversation(markup):
    annotation = Annotation.parse(markup)
    turns = [*annotation.history, ("user", annotation.text)]
    request = Request(messages=[{"role": role, "content": text} for role, text in turns])
    return build_plan(request, identify_request(request))


@pytest.mark.parametrize(
    ("labels", "suffix"),
    [
        (["Q1:", "Q2:", "Q3:"], "\n\nAnswer the above questions one by one."),
        (["a)", "b)", "c)"], ""),
        (["1.", "2.", "3."], "\n\nPut each result in a box."),
    ],
)
def test_independent_problems_are_isolated_with_their_instruction(labels, suffix):
    items = (f"{label} {problem}" for label, problem in zip(labels, PROBLEMS, strict=True))
    plan = plan_conversation("\n".join(items) + suffix)
    assert [segment.label for segment in plan.segments] == labels
    assert [build_view(plan, s).text for s in plan.segments] == [p + suffix for p in PROBLEMS]


@pytest.mark.parametrize(
    "markup",
    [
        "1. A rope is 18 m long. How long is a third of it?\n2. Cut off 2 m. What remains?",
        "@user\nDraft a reminder.\n@assistant\nDear Sam, rent of $700 is due on 3 May.\n"
        "@user\n1. Replace Sam with Lee.\n2. Make it $750.\n3. Move the date to 5 May.",
        f"@user\nFor the rest of this chat, output a single YAML mapping.\n@assistant\nOK.\n"
        f"@user\n{QUESTIONS}",
        "@user\n1. What is the capital of Chile?\n2. Who painted The Kiss?\n"
        f"@assistant\nSantiago | Klimt\n@user\n{QUESTIONS}",
        f"@system\nSign off each message with: Yours, Helpdesk\n@user\n{QUESTIONS}",
        "Use only this excerpt.\nThe kettle has a switch. If the water is hot, pour it. Otherwise, "
        "press the switch.\n\nQuestion: What do I press?",
    ],
    ids=["dependent", "edits", "earlier-rule", "few-shot", "system-rule", "passage"],
)
def test_prompt_that_needs_all_of_its_text_is_unchanged(markup):
    plan = plan_conversation(markup)
    assert not plan.has_isolation and not plan.has_conditions


def test_default_model_evaluates_conditions_on_the_whole_conversation():
    llm = LocalModel(temperature=0, max_tokens=16)
    arms = "<t arm=1>reply {}</t>. <e2 alt=1>If not</e>, <t arm=2>reply {}</t>."
    cases = {
        "@user\nTickets cost $45 and $30.\n@assistant\nNoted.\n@user\n"
        f"If <c1>they add up to more than $60</c>, {arms.format('COSTLY', 'CHEAP')}": "COSTLY",
        "@system\nYou are an invoice bot.\n@user\nEmail: See you at lunch.\n"
        f"If <c1>the email has the word 'invoice'</c>, {arms.format('BILLING', 'OTHER')}": "OTHER",
    }
    streams = []
    for markup in cases:
        annotation = Annotation.parse(markup)
        turns = [*annotation.history, ("user", annotation.text)]
        messages = [{"role": role, "content": text} for role, text in turns]
        streams.append(llm.submit(messages, structure=parse_structure(markup)))
    for stream, expected in zip(streams, cases.values(), strict=True):
        subtasks = stream.result().report["subtasks"]
        assert [s["text"] for s in subtasks if s["status"] != "skipped"] == [f"reply {expected}"]
