"""A chat template never drops a message: it is merged, or the request is rejected."""

import pytest

from ata_integrations.engine.chat_template import ChatTemplate
from ata_integrations.errors import RequestError
from tests.families import FAMILIES
from tests.tiny import CHATML, make_tokenizer

ROLES = ["system", "system", "user", "assistant", "system", "user", "system"]
MESSAGES = [{"role": role, "content": f"Text {index}."} for index, role in enumerate(ROLES)]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_system_message_is_rendered_once(name):
    chat_template = ChatTemplate(FAMILIES[name].make_tokenizer())
    prompt = chat_template.render(MESSAGES, None, 5, [(0, 7)])
    assert [prompt.text.count(message["content"]) for message in MESSAGES] == [1] * len(MESSAGES)
    assert chat_template.decode([prompt.tokens[index] for index in prompt.spans[0]]) == "Text 5."


def test_supported_system_messages_keep_their_positions():
    tokenizer = make_tokenizer()
    expected = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(tokenizer).render(MESSAGES).text == expected


def test_roles_alternate_without_system_role():
    tokenizer = make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    text = ChatTemplate(tokenizer).render(MESSAGES).text
    assert "user\nText 0.\n\nText 1.\n\nText 2.<|im_end|>" in text
    assert "user\nText 4.\n\nText 5.\n\nText 6.<|im_end|>" in text


def test_dropped_message_is_rejected():
    tokenizer = make_tokenizer(CHATML.replace("in messages", "in messages if m.role == 'user'"))
    with pytest.raises(RequestError, match="drops the assistant message at index 3"):
        ChatTemplate(tokenizer).render(MESSAGES)


def test_template_that_reads_only_blocks_receives_text_blocks():
    template = CHATML.replace("m.content", "m.content | map(attribute='text') | join")
    expected = ChatTemplate(make_tokenizer()).render(MESSAGES)
    assert ChatTemplate(make_tokenizer(template)).render(MESSAGES) == expected
