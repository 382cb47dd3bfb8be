"""The exceptions that the package raises.

None is a `ValueError`, because LlamaIndex converts those to the answer "Empty Response".
"""


class ATAError(Exception):
    """The base class of every exception that this package raises."""


class RequestError(ATAError):
    """The messages or settings of a call are invalid."""


class PromptTooLongError(RequestError):
    """The prompt exceeds the model's context window or a request size limit."""


class StructureError(RequestError):
    """A structure is malformed or does not match its prompt."""


class StructureLimitError(StructureError):
    """A prompt exceeds the identifier's limit on length, sub-task count or nesting depth."""


class ModelError(ATAError):
    """A model cannot be loaded, or the engine would compute wrong logits for it."""


class ModelNotFoundError(ModelError):
    """A model's directory, hub repository, revision or file does not exist."""


class ProfileError(ATAError):
    """A head profile is missing, corrupt or calibrated for another model."""


class DataError(ATAError):
    """A user's file cannot be read or parsed."""


class GenerationError(ATAError):
    """A request failed after generation had started."""


class CutOffError(GenerationError):
    """The token limit or a stop string truncated a tool call or a JSON result.

    `partial_text` is the text generated up to that point, including any tool-call syntax.
    """

    def __init__(self, message: str, partial_text: str = "") -> None:
        super().__init__(message)
        self.partial_text = partial_text


class SchemaViolationError(GenerationError):
    """A tool call or a JSON result does not match its schema, or the schema is unenforceable."""


class BusyError(ATAError):
    """The engine's queue or KV cache is full."""
