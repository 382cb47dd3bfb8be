import pytest
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage
from pydantic import ValidationError

from ata_integrations.engine.chat_template import ChatTemplate
from ata_integrations.errors import RequestError
from ata_integrations.langchain import ATALLM, ChatATA


def test_history_with_unpaired_tool_messages_is_accepted(chat):
    call = {"name": "f", "id": "1"}
    for turn in (
        AIMessage("", tool_calls=[call | {"args": {}}]),
        AIMessage("", invalid_tool_calls=[call | {"args": "{", "error": "Broken"}]),
        ToolMessage([{"type": "file", "name": "a.txt"}], tool_call_id="1"),
    ):
        assert chat.invoke([HumanMessage("Go"), turn, HumanMessage("Again")]).text


def test_equivalent_message_formats_give_same_reply(chat):
    expected = chat.invoke([("system", "Be brief."), ("user", "Hello")]).text
    blocks = HumanMessage([{"type": "text", "text": "Hello"}])
    assert chat.invoke([ChatMessage("Be brief.", role="developer"), blocks]).text == expected
    assert chat.invoke([HumanMessage("Hello"), AIMessage("Well,")]).text


def test_invalid_input_is_named_in_error(chat):
    image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    with pytest.raises(RequestError, match=r"^Only text.*'image'\.$"):
        chat.invoke([HumanMessage([image])])
    with pytest.raises(RequestError, match=r"^A message cannot have the role 'narrator'"):
        chat.invoke([ChatMessage("Hello", role="narrator")])
    with pytest.raises(RequestError, match="max_length"):
        chat.invoke("Hello", max_length=3)
    for model_class in (ChatATA, ATALLM):
        with pytest.raises(ValidationError, match="max_length"):
            model_class(max_length=3)


@pytest.fixture
def get_prompt(chat, monkeypatch):
    """Invoke the model on some messages, and return the rendered prompt."""
    prompts, render = [], ChatTemplate.render

    def record_prompt(*args, **kwargs):
        prompts.append(render(*args, **kwargs))
        return prompts[-1]

    def invoke_model(messages, **kwargs):
        chat.invoke(messages, max_tokens=1, **kwargs)
        return chat.engine.tokenizer.decode(prompts[-1].tokens)

    monkeypatch.setattr(ChatTemplate, "render", record_prompt)
    return invoke_model


def test_message_name_and_error_status_are_rendered(get_prompt):
    call = AIMessage("", tool_calls=[{"name": "read", "args": {}, "id": "1"}])
    result = ToolMessage("No such file", tool_call_id="1", status="error")
    prompt = get_prompt([HumanMessage("Go", name="Ada"), call, result])
    assert "Ada: Go" in prompt and "Error: No such file" in prompt


@pytest.mark.parametrize(
    ("metadata", "kwargs", "is_continued"),
    [
        ({}, {}, True),
        ({"finish_reason": "stop"}, {}, False),
        ({"stop_reason": "end_turn"}, {}, False),
        ({"finish_reason": "length"}, {}, True),
        ({"finish_reason": "MAX_TOKENS"}, {}, True),
        ({"finish_reason": "stop"}, {"continue_final_message": True}, True),
    ],
)
def test_finish_reason_distinguishes_prefill_from_finished_turn(
    get_prompt, metadata, kwargs, is_continued
):
    prompt = get_prompt(["Hello", AIMessage("Well,", response_metadata=metadata)], **kwargs)
    assert prompt.endswith("Well," if is_continued else "Well,<|im_end|>\n<|im_start|>assistant\n")


def test_structured_output_follows_finished_turn(tool_chat):
    schema = {"type": "object", "properties": {"next": {"enum": ["END"]}}, "required": ["next"]}
    history = [HumanMessage("Name a river."), AIMessage("The Nile.")]
    assert tool_chat.with_structured_output(schema).invoke(history) == {"next": "END"}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"content": [{"type": "refusal", "refusal": "I cannot."}]}, "assistant\nI cannot.<"),
        ({"content": "", "additional_kwargs": {"refusal": "I cannot."}}, "assistant\nI cannot.<"),
        (
            {"content": [{"type": "server_tool_call", "name": "search", "args": {"q": "tin"}}]},
            '"name": "search", "args": {"q": "tin"}',
        ),
        (
            {"content": [{"type": "server_tool_result", "output": "Tin is a metal."}]},
            "Tin is a metal.",
        ),
        (
            {
                "content": [
                    {
                        "type": "web_search_tool_result",
                        "content": [{"title": "Tin", "encrypted_content": "AAAA"}],
                    }
                ]
            },
            '[{"title": "Tin"}]',
        ),
        (
            {"content": [{"type": "non_standard", "value": {"type": "redacted_thinking"}}, "Hi"]},
            "assistant\nHi<",
        ),
    ],
)
def test_other_provider_blocks_are_rendered(get_prompt, fields, expected_text):
    assert expected_text in get_prompt(["Hello", AIMessage(**fields), "Go on"])


def test_truncated_tool_call_arguments_are_preserved(get_prompt):
    call = {"name": "read", "id": "1", "args": '{"path": "notes', "error": None}
    assert "notes" in get_prompt(["Go", AIMessage("", invalid_tool_calls=[call]), "Retry"])
