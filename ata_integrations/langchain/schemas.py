"""Convert LangChain's tool and schema objects to OpenAI's format and to JSON Schema."""

from collections.abc import Mapping
from typing import Any

from langchain_core.tools import BaseTool, create_schema_from_function
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass, model_json_schema
from pydantic import BaseModel
from typing_extensions import is_typeddict

from ata_integrations.compat.schemas import (
    JsonSchema,
    inline_root_reference,
    is_recursive_schema,
    unwrap_named_schema,
)
from ata_integrations.errors import RequestError
from ata_integrations.langchain.typed_dicts import build_typed_dict_schema
from ata_integrations.protocol.request import Tool


def convert_keyword_objects(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keywords` with `tools` and `response_format` in OpenAI's format, without `stream`."""
    converted = {name: value for name, value in keywords.items() if name != "stream"}
    if tools := keywords.get("tools"):
        converted["tools"] = [convert_tool(tool) for tool in tools]
    match keywords.get("response_format"):
        case None | {"type": "text" | "json_object"}:
            pass
        case {"type": "json_schema", "json_schema": schema} | schema:
            json_schema = {"schema": convert_schema(schema)}
            converted["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return converted


def convert_tool(tool: Any) -> dict[str, Any]:
    """Convert any tool that LangChain accepts to OpenAI's format."""
    if is_typeddict(tool):
        schema = inline_root_reference(build_typed_dict_schema(tool))
        header = {"name": tool.__name__, "description": schema.pop("description", "")}
        return {"type": "function", "function": header | {"parameters": schema}}
    try:
        openai_tool = convert_to_openai_tool(tool.model_dump() if isinstance(tool, Tool) else tool)
    except ValueError as error:
        raise RequestError(f"Cannot convert {tool!r:.200} to a tool: {error}") from error
    if "function" in openai_tool and (recursive_schema := _find_recursive_schema(tool)):
        openai_tool["function"]["parameters"] = {
            key: value
            for key, value in recursive_schema.items()
            if key not in ("title", "description")
        }
    return openai_tool


def convert_schema(schema: Any) -> JsonSchema:
    """Return the JSON Schema of a pydantic class, a `TypedDict`, a tool or a wrapped schema."""
    match schema:
        case {"schema": dict()}:
            return unwrap_named_schema(schema)
        case type() if issubclass(schema, BaseModel):
            return schema.model_json_schema()
        case type() if is_typeddict(schema):
            return build_typed_dict_schema(schema)
        case dict() if not schema.keys() & {"function", "parameters", "input_schema"}:
            return schema
    try:
        return _find_recursive_schema(schema) or convert_to_json_schema(schema)
    except (TypeError, ValueError) as error:
        raise RequestError(f"Cannot convert {schema!r} to a JSON Schema.") from error


def get_traceable_schema(schema: Any) -> Any:
    """Return `schema`, or its JSON Schema if LangChain's tracing would fail to convert it."""
    try:
        convert_to_json_schema(schema)
    except Exception:
        return {"title": "result"} | convert_schema(schema)
    return schema


def _find_recursive_schema(tool: Any) -> JsonSchema | None:
    """Return the parameter schema of `tool` if it is recursive.

    LangChain's conversion inlines every `$ref` and replaces a cyclic one with `{}`.
    """
    if isinstance(tool, BaseTool):
        source = tool.tool_call_schema
    elif is_basemodel_subclass(tool):
        source = tool
    elif callable(tool):
        source = create_schema_from_function(
            getattr(tool, "__name__", "tool"),
            tool,
            filter_args=(),
            parse_docstring=True,
            include_injected=False,
        )
    else:
        return None
    schema = source if isinstance(source, dict) else model_json_schema(source)
    return inline_root_reference(schema) if is_recursive_schema(schema) else None
