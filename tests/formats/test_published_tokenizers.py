"""The published templates and token boundaries of SmolLM3 and Granite 3.3, without weights."""

import pytest
from transformers import AutoTokenizer

from tests.families import FAMILIES
from tests.formats.examples import RESULT_SCHEMA, TOOLS
from tests.formats.family_model import QUESTION, FamilyModel, ParsedReply

pytestmark = pytest.mark.slow

MODEL_IDS = {
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "granite3": "ibm-granite/granite-3.3-2b-instruct",
}


@pytest.mark.parametrize("name", MODEL_IDS)
def test_published_tokenizer_matches_its_test_family(name):
    family, model = FAMILIES[name], FamilyModel(AutoTokenizer.from_pretrained(MODEL_IDS[name]))
    reasoning, result = family.reasoning.format("Hm."), '{"number": 3}'
    for fields, answer, expected in [
        ({"tools": TOOLS}, family.call, ParsedReply("", "Hm.", [("add", {"a": 1})])),
        ({"tools": TOOLS}, family.answer.format("No."), ParsedReply("No.", "Hm.")),
        ({"response_schema": RESULT_SCHEMA}, result, ParsedReply(result, "Hm.")),
    ]:
        turn = model.start_turn(reasoning=True, **fields)
        assert turn.is_accepted(reasoning + answer)
        assert turn.parse_reply(reasoning + answer) == expected

    systems = [{"role": "system", "content": f"Rule {index}."} for index in range(3)]
    text = model.start_turn([*systems[:2], QUESTION, systems[2], QUESTION]).prompt.text
    assert all(text.count(message["content"]) == 1 for message in systems)
