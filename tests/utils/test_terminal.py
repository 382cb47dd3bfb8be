import json
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from ata_integrations.utils.terminal import escape_control_characters

TEXT_WITH_CONTROLS = st.text(st.characters(max_codepoint=0x100))


def test_control_characters_are_escaped_and_other_text_is_unchanged():
    escaped = escape_control_characters("Köln\t\x1b[2J\x9b\r\n東京\r")
    assert escaped == "Köln\t\\u001b[2J\\u009b\n東京\\u000d"


@given(TEXT_WITH_CONTROLS)
def test_escaped_json_has_no_control_characters_and_round_trips(text):
    escaped = escape_control_characters(json.dumps(text, ensure_ascii=False))
    assert "Cc" not in map(unicodedata.category, escaped)
    assert json.loads(escaped) == text
