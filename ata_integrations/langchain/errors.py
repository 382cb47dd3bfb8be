"""The package's exceptions as subclasses of LangChain's `ModelError` classes.

They are separate from `ata_integrations.errors`, which must not import a framework.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core import exceptions as langchain_errors

from ata_integrations import errors


class RequestError(errors.RequestError, langchain_errors.ModelInvalidRequestError):
    """An invalid call."""


class StructureError(errors.StructureError, langchain_errors.ModelInvalidRequestError):
    """An invalid `structure`."""


class ProfileError(errors.ProfileError, langchain_errors.ModelInvalidRequestError):
    """A steering mode without a valid head profile."""


class PromptTooLongError(errors.PromptTooLongError, langchain_errors.ContextOverflowError):
    """An overflow that LangChain's context management recognises."""


class ModelError(errors.ModelError, langchain_errors.ModelError):
    """A model that cannot be loaded. Not retryable."""


class ModelNotFoundError(errors.ModelNotFoundError, langchain_errors.ModelNotFoundError):
    """A model, revision or file that does not exist."""


class BusyError(errors.BusyError, langchain_errors.ModelRateLimitError):
    """A full queue or KV cache. Retryable."""


class GenerationError(errors.GenerationError, langchain_errors.ModelAPIError):
    """A failure during generation. Retryable."""


class GenerationTimeoutError(errors.GenerationError, langchain_errors.ModelTimeoutError):
    """An expired `timeout`. Retryable."""


class CutOffError(errors.CutOffError, langchain_errors.ModelError):
    """A truncated tool call or JSON result. Not retryable."""


class SchemaViolationError(errors.SchemaViolationError, langchain_errors.ModelError):
    """A tool call or JSON result that violates its schema. Not retryable."""


_LANGCHAIN_CLASSES: dict[type, type[errors.ATAError]] = {
    error_class.__bases__[0]: error_class
    for error_class in (
        *(RequestError, StructureError, ProfileError, PromptTooLongError),
        *(ModelError, ModelNotFoundError, BusyError),
        *(GenerationError, CutOffError, SchemaViolationError),
    )
}


def create_timeout_error(timeout: float) -> GenerationTimeoutError:
    """Return the error for a reply that took more than `timeout` seconds."""
    return GenerationTimeoutError(
        f"The timeout of {timeout} s expired before the reply was complete."
    )


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise an `ATAError` as this module's subclass of its closest base class."""
    try:
        yield
    except errors.ATAError as error:
        error_class = next(filter(None, map(_LANGCHAIN_CLASSES.get, type(error).__mro__)), None)
        if error_class is None or isinstance(error, langchain_errors.ModelError):
            raise
        translated = error_class(*error.args)
        vars(translated).update(vars(error))
        raise translated.with_traceback(error.__traceback__) from error.__cause__
