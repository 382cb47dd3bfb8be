import pytest
from jsonschema import Draft202012Validator
from llama_index.core.base.llms.types import CitableBlock, DocumentBlock, ToolCallBlock
from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel

from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import ToolCall
from tests.llama_index.utils import TOOLS


def build_tool_call_message(arguments, is_openai_format):
    if is_openai_format:
        call = {"id": "c1", "function": {"name": "lamp", "arguments": arguments}}
        return ChatMessage(role="assistant", additional_kwargs={"tool_calls": [call]})
    block = ToolCallBlock(tool_call_id="c1", tool_name="lamp", tool_kwargs=arguments)
    return ChatMessage(role="assistant", blocks=[block])


def test_text_blocks_are_joined_and_images_rejected(llm, requests):
    llm.chat([ChatMessage(blocks=[TextBlock(text="One"), TextBlock(text="Two")])])
    assert requests[0].messages[0].content == "One\nTwo"
    with pytest.raises(RequestError, match="image"):
        llm.chat([ChatMessage(blocks=[ImageBlock(image=b"not a picture")])])


def test_citable_block_is_converted_to_text_and_media_rejected(llm, requests):
    def build_cited_messages(role, block):
        blocks = [CitableBlock(title="Metals", source="a.txt", content=[block])]
        return [ChatMessage(role=role, blocks=blocks)]

    llm.chat(build_cited_messages("user", TextBlock(text="Tin")))
    assert requests[0].messages[0].content == "Metals (a.txt)\nTin"
    with pytest.raises(RequestError, match="image"):
        llm.chat(build_cited_messages("tool", ImageBlock(image=b"not a picture")))


@pytest.mark.parametrize("is_openai_format", [False, True])
def test_past_tool_calls_and_results_are_converted(tool_llm, requests, is_openai_format):
    result = ChatMessage(role="tool", content="Done.", additional_kwargs={"tool_call_id": "c1"})
    tool_llm.chat(
        [
            ChatMessage(content="Go."),
            build_tool_call_message('{"state": "on"}', is_openai_format),
            result,
        ],
        max_tokens=1,
    )
    _, call, tool_result = requests[0].messages
    assert call.tool_calls == (ToolCall(id="c1", name="lamp", arguments={"state": "on"}),)
    assert (tool_result.role, tool_result.tool_call_id, tool_result.content) == (
        "tool",
        "c1",
        "Done.",
    )


@pytest.mark.parametrize("is_openai_format", [False, True])
def test_truncated_tool_call_arguments_are_preserved(llm, requests, is_openai_format):
    call_message = build_tool_call_message('{"state": "o', is_openai_format)
    llm.chat([ChatMessage(content="Go."), call_message, ChatMessage(content="Retry.")])
    assert requests[0].messages[1].tool_calls[0].arguments == {"invalid_json": '{"state": "o'}


def test_name_error_status_and_refusal_are_converted(llm, requests):
    llm.chat(
        [
            ChatMessage(content="Go.", additional_kwargs={"name": "Ada"}),
            ChatMessage(role="assistant", additional_kwargs={"refusal": "I cannot."}),
            ChatMessage(role="tool", content="No file", additional_kwargs={"is_error": True}),
        ]
    )
    user, assistant, tool_result = requests[0].messages
    assert (user.name, assistant.content, tool_result.is_error) == ("Ada", "I cannot.", True)


def test_text_document_block_is_converted_to_text(llm, requests, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Étain", encoding="utf-8")
    blocks = [
        DocumentBlock(data=b"BMW makes cars.", title="Cars"),
        DocumentBlock(path=path),
        DocumentBlock(url="data:text/plain;base64,VGluIQ=="),
    ]
    llm.chat([ChatMessage(blocks=blocks)])
    assert requests[0].messages[0].content == "Cars\nBMW makes cars.\nÉtain\nTin!"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"data": b"%PDF-1.4\n1 0 obj"}, "is binary"),
        ({"data": b"\xff\xd8\xff"}, "as UTF-8"),
        ({"path": "missing.txt"}, "missing.txt"),
        ({"url": "unknown://notes.txt"}, "not downloaded"),
    ],
)
def test_unreadable_document_block_is_rejected(llm, fields, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        llm.chat([ChatMessage(blocks=[DocumentBlock(**fields)])])


@pytest.mark.parametrize("tool", [TOOLS[0], TOOLS[0].metadata.to_openai_tool()])
def test_chat_accepts_openai_tools_and_tool_objects(tool_llm, tool):
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    response = tool_llm.chat([ChatMessage(content="Go.")], tools=[tool], **options)
    [call] = tool_llm.get_tool_calls_from_response(response)
    assert call.tool_name == "switch_lamp" and call.tool_kwargs["state"] in ("on", "off")


def test_recursive_tool_schema_constrains_every_depth(llm, requests):
    class Node(BaseModel):
        value: int
        next: Node | None = None

    tool = FunctionTool.from_defaults(lambda **_: None, name="store_list", fn_schema=Node)
    llm.chat_with_tools([tool], "Go.", max_tokens=1)
    parameters = requests[0].tools[0].parameters
    assert list(parameters["properties"]) == ["value", "next"]
    validator = Draft202012Validator(parameters)
    assert validator.is_valid({"value": 1, "next": {"value": 2, "next": {"value": 3}}})
    assert not validator.is_valid({"value": 1, "next": {"value": 2, "next": {}}})
