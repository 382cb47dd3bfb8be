"""Convert LlamaIndex messages and tools to the engine's."""

from collections.abc import Iterable, Iterator
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    CitableBlock,
    CitationBlock,
    DocumentBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.tools import BaseTool

from ata_integrations.compat.messages import convert_tool_call, translate_message_fields
from ata_integrations.compat.schemas import inline_root_reference
from ata_integrations.errors import RequestError
from ata_integrations.protocol.request import Message, Tool, ToolCall

_OMITTED_BLOCK_TYPES = ("tool_call", "thinking", "cache")
_FORWARDED_KWARGS = ("tool_call_id", "name", "refusal")
_DEFAULT_DOCUMENT_TITLE = "input_document"


def convert_message(message: ChatMessage) -> Message:
    """Convert `message`, omitting cache blocks. Media raises `RequestError`."""
    kwargs = message.additional_kwargs
    fields = {name: kwargs.get(name) for name in _FORWARDED_KWARGS} | {
        "role": message.role.value,
        "content": list(_convert_blocks(message.blocks)),
        "tool_calls": get_tool_calls(message),
        "reasoning": "".join(
            block.content or "" for block in message.blocks if isinstance(block, ThinkingBlock)
        ),
        "is_error": bool(kwargs.get("is_error")) or kwargs.get("status") == "error",
    }
    return Message(**translate_message_fields(fields))


def get_tool_calls(message: ChatMessage) -> list[ToolCall]:
    """Return the calls in `message.blocks`, or else those in `additional_kwargs["tool_calls"]`."""
    calls = [
        ToolCall.from_history(block.tool_call_id, block.tool_name, block.tool_kwargs)
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]
    return calls or list(map(convert_tool_call, message.additional_kwargs.get("tool_calls") or ()))


def convert_tool(tool: BaseTool) -> Tool:
    """Return the name, description and parameter schema of `tool`."""
    metadata = tool.metadata
    parameters = metadata.get_parameters_dict()
    # `get_parameters_dict` drops the top-level `$ref` of a recursive class.
    if metadata.fn_schema and "$ref" in (schema := metadata.fn_schema.model_json_schema()):
        parameters = inline_root_reference(schema)
    return Tool(name=metadata.get_name(), description=metadata.description, parameters=parameters)


def _convert_blocks(blocks: Iterable[Any]) -> Iterator[str | dict[str, Any]]:
    for block in blocks:
        if isinstance(block, TextBlock):
            yield block.text
        elif isinstance(block, DocumentBlock):
            title = None if block.title == _DEFAULT_DOCUMENT_TITLE else block.title
            yield {"type": "text-plain", "title": title, "text": _read_document_text(block)}
        elif isinstance(block, CitableBlock | CitationBlock):
            yield f"{block.title} ({block.source})"
            children = block.content if isinstance(block, CitableBlock) else [block.cited_content]
            for child in _convert_blocks(children):
                yield {"type": "text-plain", "text": child} if isinstance(child, str) else child
        elif block.block_type not in _OMITTED_BLOCK_TYPES:
            yield {"type": block.block_type, "data": block}


def _read_document_text(block: DocumentBlock) -> str:
    """Decode a UTF-8 document.

    The content decides, because LlamaIndex guesses no MIME type for most text, and a wrong one for
    text that starts with a magic number such as `BM`.
    """
    if block.data is None and block.path is None and not (block.url or "").startswith("data:"):
        raise RequestError(
            f"DocumentBlock {block.title!r} requires data, path or a data: URL; remote URLs are "
            "not downloaded."
        )
    try:
        content = block.resolve_document().read()
        text = content if isinstance(content, str) else content.decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise RequestError(
            f"Cannot read DocumentBlock {block.title!r} as UTF-8 text: {error}"
        ) from error
    if "\0" in text or text.startswith("%PDF-"):
        raise RequestError(f"Only text is supported, but DocumentBlock {block.title!r} is binary.")
    return text
