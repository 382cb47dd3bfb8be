"""The fields, request submission and timeout that `ChatATA` and `ATALLM` share."""

import asyncio
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from langchain_core.caches import BaseCache
from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import get_config_list
from pydantic import Field, field_validator

from ata_integrations.compat.choices import MAX_CHOICE_COUNT, get_choice_seeds
from ata_integrations.compat.keywords import is_loaded_object, translate_call_keywords
from ata_integrations.compat.model import DropInModel
from ata_integrations.langchain.cancellation import CancelScope, open_scoped_stream
from ata_integrations.langchain.errors import (
    GenerationError,
    create_timeout_error,
    translate_errors,
)
from ata_integrations.langchain.schemas import convert_keyword_objects
from ata_integrations.model import LocalModel, Messages
from ata_integrations.protocol.outputs import Answer, Event
from ata_integrations.protocol.request import Request, Sampling
from ata_integrations.protocol.stream import Stream
from ata_integrations.steering.settings import Steering

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

BATCH_THREAD_COUNT = 256
"""`batch` threads only wait on the engine, so LangChain's CPU-based default is too low."""

_OBJECT_KEYS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class BaseATA[Output: (AIMessage, str)](BaseLanguageModel[Output], DropInModel):
    """A local model with LangChain's standard parameters."""

    stop: list[str] | None = None
    """The stop strings for calls that pass none."""
    timeout: float | None = Field(default=None, gt=0, le=threading.TIMEOUT_MAX)
    """The time limit in seconds for generating a reply, from when the request is accepted."""
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICE_COUNT)
    """The number of replies that `generate` returns for each prompt."""
    engine_holder: Any = Field(default_factory=dict, exclude=True, repr=False)
    """Internal. Holds the last engine used: `configurable_fields` builds a model from these fields
    for each call, which would otherwise reload the weights."""

    @field_validator("timeout", mode="before")
    @classmethod
    def _get_read_timeout(cls, timeout: Any) -> Any:
        """Of a (connect, read) pair or an `httpx.Timeout`, only the read timeout applies."""
        if isinstance(timeout, tuple) and timeout:
            return timeout[-1]
        return getattr(timeout, "read", timeout)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"__dict__": state["__dict__"] | {"engine_holder": {}}}

    def build_request(self, messages: Messages, **settings: Any) -> Request:
        """Build a request from this model's fields and `stop`, overridden by `settings`."""
        settings = {"stop": self.stop} | self._translate_call_keywords(settings)
        return super().build_request(messages, **settings)

    def get_token_ids(self, text: str) -> list[int]:
        """Tokenize `text` with this model's tokenizer."""
        if self.custom_get_token_ids:
            return self.custom_get_token_ids(text)
        return self.engine.tokenizer.encode(text, add_special_tokens=False)

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Output]:
        """Decode `inputs` in shared forward passes. Each succeeds or fails independently."""
        configs = get_config_list(config, len(inputs))
        for item_config in configs:
            item_config["max_concurrency"] = (
                item_config.get("max_concurrency") or BATCH_THREAD_COUNT
            )
        kwargs["return_exceptions"] = return_exceptions
        return CancelScope().run_function(lambda: Runnable.batch(self, inputs, configs, **kwargs))

    def batch_as_completed(self, *args: Any, **kwargs: Any) -> Iterator[tuple[int, Any]]:
        """Yield (index, output) pairs. Ctrl-C or closing the iterator cancels the rest."""
        return CancelScope().iter_items(super().batch_as_completed(*args, **kwargs))

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The fields that affect a reply, for callbacks and cache keys. Loads no weights."""
        names = (*Sampling.model_fields, "n", "response_schema", "revision", "dtype", "device")
        return {name: getattr(self, name) for name in names} | {
            "model": _get_source_key(self.model),
            "tokenizer": _get_source_key(self.tokenizer),
            "default_stop": self.stop,
            "steering": Steering.model_validate(self.steering).model_dump(mode="json"),
        }

    def _is_cache_enabled(self) -> bool:
        if isinstance(self.cache, BaseCache):
            return True
        return self.cache is not False and get_llm_cache() is not None

    def _get_cache_params(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the cache key entries for a call's `kwargs` and for the model that serves it.

        Loads the weights, because a name or path does not identify them.
        """
        settings = self._translate_call_keywords(kwargs)
        engine = self._load_engine(settings.pop("model", None))
        # LangChain overwrites "stop" with its own argument, which omits `stop_sequences`.
        settings["call_stop"] = settings.pop("stop", None)
        return settings | {
            "model_digest": engine.loaded_model.digest,
            "profile_digest": engine.profile_digest,
        }

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop or self.stop, **kwargs)
        params["ls_provider"] = "ata"
        params["ls_model_name"] = self._get_model_name(kwargs)
        return params

    def _translate_call_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        with translate_errors():
            return translate_call_keywords(convert_keyword_objects(keywords), self.temperature)

    def _split_choices(self, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the keywords of each of a call's `n` requests."""
        settings = self._translate_call_keywords(kwargs)
        settings["stop_sequences"] = settings.pop("stop", None)  # `stop` is a positional argument.
        with translate_errors():
            seeds = get_choice_seeds(settings.pop("n", self.n), settings.get("seed", self.seed))
        return [settings | {"seed": seed} for seed in seeds]

    def _get_model_name(self, kwargs: dict[str, Any]) -> str:
        return self._resolve_model(kwargs.get("model")).model_id

    def _resolve_model(self, model: Any) -> LocalModel:
        """Return `self`, or for a call's `model=` a `LocalModel` with the same settings."""
        if model is None or model == self.model:
            return self
        fields = {name: getattr(self, name) for name in LocalModel.model_fields}
        return LocalModel.model_validate(
            fields | {"model": model, "tokenizer": None, "revision": None}
        )

    def _load_engine(self, model: Any) -> "Engine":
        with translate_errors():
            engine = self.engine_holder["engine"] = self._resolve_model(model).engine
        return engine

    def _submit_request(
        self, messages: Messages, stop: list[str] | None, **settings: Any
    ) -> Stream:
        model = settings.pop("model", None)
        with translate_errors():
            request = self.build_request(messages, stop=stop, **settings)
            engine = self._load_engine(model)
            return open_scoped_stream(lambda: engine.submit(request))

    async def _asubmit_request(
        self, messages: Messages, stop: list[str] | None, **settings: Any
    ) -> Stream:
        return await asyncio.to_thread(self._submit_request, messages, stop, **settings)

    def _read_events(self, stream: Stream) -> Iterator[Event]:
        event = None
        with self._enforce_timeout(stream):
            for event in stream:
                yield event
        if not isinstance(event, Answer):
            raise self._create_incomplete_error()

    async def _aread_events(self, stream: Stream) -> AsyncGenerator[Event]:
        event = None
        with self._enforce_timeout(stream):
            async for event in stream:
                yield event
        if not isinstance(event, Answer):
            raise self._create_incomplete_error()

    @contextmanager
    def _enforce_timeout(self, stream: Stream) -> Iterator[None]:
        """Cancel generation at the timeout, and close `stream` on exit. Reading has no limit."""
        timer = threading.Timer(self.timeout or 0, stream.cancel)
        timer.daemon = True
        if self.timeout:
            timer.start()
        try:
            with translate_errors():
                yield
        finally:
            timer.cancel()
            stream.close()

    def _create_incomplete_error(self) -> Exception:
        if self.timeout:
            return create_timeout_error(self.timeout)
        return GenerationError("The engine stopped before the reply was complete.")


def _get_source_key(source: Any) -> str | None:
    """Return a name or path unchanged, and a unique key for a loaded object."""
    if not is_loaded_object(source):
        return source and str(source)
    return _OBJECT_KEYS.setdefault(source, f"{source.name_or_path}@{uuid.uuid4()}")
