"""The user message of a stage."""

import pytest

from ata_integrations.agents.prompts import build_step_prompt
from ata_integrations.planning.planner import build_plan
from ata_integrations.planning.prompt_view import build_view
from ata_integrations.protocol.request import Message, Request
from tests.prompts import parse_structure


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("If <c1>7 is late</c>, with code X9, <t arm=1>cancel it.</t>", "with code X9, cancel it."),
        ("If <c1>7 is late</c>, do not <t arm=1>cancel it.</t>", "do not cancel it."),
        ("<t arm=1>Cancel it</t> with code X9 if <c1>7 is late</c>.", "Cancel it with code X9."),
        (
            "If <c1>7 is late</c> <t arm=1>cancel it</t> with code X9, "
            "<e2 alt=1>else</e> <t arm=2>wait.</t>",
            "cancel it with code X9.",
        ),
        (
            "If <c1>7 is late</c> <t arm=1>cancel it</t>, "
            "but <e2 alt=1>if not</e>, <t arm=2>wait.</t>",
            "cancel it.",
        ),
        (
            "If <c1>7 is late</c> <t arm=1>cancel it</t> "
            "and <e2 alt=1>if not</e>, <t arm=2>wait.</t>",
            "cancel it.",
        ),
        (
            "If <c1>7 is late</c> <t arm=1>cancel it</t>, on Friday, "
            "<e2 alt=1>else</e> <t arm=2>wait.</t>",
            "cancel it, on Friday.",
        ),
    ],
)
def test_arm_keeps_untagged_details_but_no_connective(markup, expected):
    structure = parse_structure(markup)
    request = Request(messages=(Message(role="user", content=structure.text),))
    plan = build_plan(request, structure)
    assert build_step_prompt(plan, [0], is_first=False) == f"Since 7 is late, {expected}"
    plain_text = build_view(plan, plan.segments[0], {0: 0}).text
    assert plain_text.rstrip(".") == f"Since 7 is late, {expected}".rstrip(".")
