"""Build the JSON Schema of a `TypedDict`. LangChain's conversion drops `None` and `NotRequired`."""

from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter
from typing_extensions import TypedDict, is_typeddict

from ata_integrations.errors import RequestError


def build_typed_dict_schema(typed_dict: Any) -> dict[str, Any]:
    """Return the schema, with support for LangChain's `Annotated[type, default, "description"]`."""
    try:
        return TypeAdapter(_convert_annotation(typed_dict, {})).json_schema()
    except (NameError, PydanticUserError) as error:
        raise RequestError(f"Cannot convert {typed_dict!r} to a JSON Schema: {error}") from error


def _convert_annotation(annotation: Any, copies: dict[Any, Any]) -> Any:
    """Replace LangChain's `Annotated` metadata with pydantic `Field`s, recursively."""
    if is_typeddict(annotation):
        return copies.get(annotation) or _copy_typed_dict(annotation, copies)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base_type = _convert_annotation(arguments[0], copies)
        return Annotated[base_type, *_convert_metadata(arguments[1:])]
    converted = tuple(_convert_annotation(argument, copies) for argument in arguments)
    if converted == arguments:
        return annotation
    generic: Any = Union if origin is UnionType else origin
    return generic[converted if len(converted) > 1 else converted[0]]


def _copy_typed_dict(typed_dict: Any, copies: dict[Any, Any]) -> Any:
    """Return a copy of `typed_dict` with converted annotations, and register it in `copies`."""
    factory: Any = TypedDict
    # Registered while still empty, because its annotations may refer to it.
    copy = copies[typed_dict] = factory(typed_dict.__name__, {})
    namespace = {typed_dict.__name__: typed_dict}
    hints = get_type_hints(typed_dict, localns=namespace, include_extras=True)
    copy.__annotations__ = {key: _convert_annotation(hint, copies) for key, hint in hints.items()}
    for name in ("__doc__", "__module__", "__required_keys__", "__pydantic_config__"):
        if hasattr(typed_dict, name):
            setattr(copy, name, getattr(typed_dict, name))
    return copy


def _convert_metadata(metadata: tuple[Any, ...]) -> tuple[Any, ...]:
    match metadata:
        case (str(description),):
            return (Field(description=description),)
        case (default, str(description)) if _is_default_value(default):
            return (Field(default, description=description),)
        case (default,) if _is_default_value(default):
            return (Field(default),)
    return metadata


def _is_default_value(value: Any) -> bool:
    return value is ... or isinstance(value, NoneType | int | float | str | list | tuple | dict)
