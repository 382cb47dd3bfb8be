"""The settings and lazily loaded engine that every model class shares."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr

from ata_integrations.execution.backend import Backend, Program
from ata_integrations.execution.driver import call_function, read_stream
from ata_integrations.planning.plan import Plan
from ata_integrations.protocol.outputs import Answer, Delta, Event
from ata_integrations.protocol.request import Message, Request, Sampling
from ata_integrations.protocol.stream import Stream
from ata_integrations.steering.profile import HeadProfile, migrate_profile_file
from ata_integrations.steering.settings import Mode, Steering
from ata_integrations.utils.locks import LOADING_LOCK

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DType = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Messages = str | Iterable[Message | Mapping[str, Any]]


class LocalModel(Sampling):
    """A locally hosted model, without a framework. Weights load on first use.

    Instances with the same model, dtype and device share one copy of the weights.
    """

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    model: Any = DEFAULT_MODEL
    """A hub id, a directory, a GGUF file in either, or a loaded transformers model."""
    tokenizer: Any = Field(default=None, repr=False)
    """A hub id, a directory or a loaded tokenizer. Defaults to the model's tokenizer."""
    revision: str | None = None
    """A branch, tag or commit of a hub model, and of its own tokenizer."""
    steering: Mode | Steering = "auto"
    dtype: DType = "auto"
    device: str = "auto"
    """``"cpu"``, ``"cuda:1"``, ``"mps"`` …, or ``"balanced"`` to shard across all GPUs."""
    trust_remote_code: bool = False

    _engine: "Engine | None" = PrivateAttr(default=None)
    _engine_settings: tuple[Any, ...] = PrivateAttr(default=())

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the settings without the engine, which is rebuilt on first use."""
        state = super().__getstate__()
        private = state["__pydantic_private__"] | {"_engine": None, "_engine_settings": ()}
        return state | {"__pydantic_private__": private}

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """Copy the settings, and share the weights."""
        memo = {} if memo is None else memo
        memo |= {id(shared): shared for shared in (self.model, self.tokenizer)}
        return super().__deepcopy__(memo)

    @property
    def engine(self) -> "Engine":
        """The shared engine for the current settings; built on first use and when it is stale."""
        sources = (self.model, self.tokenizer)
        settings = (*sources, self.dtype, self.device, self.trust_remote_code, self.revision)
        if (engine := self._get_current_engine(settings)) is None:
            with LOADING_LOCK:
                from ata_integrations.backends.local_engine import get_shared_engine

                if (engine := self._get_current_engine(settings)) is None:
                    self._engine = None  # Release the old weights before loading new ones.
                    self._engine = engine = get_shared_engine(*settings)
                    self._engine_settings = settings
        return engine

    def _get_current_engine(self, settings: tuple[Any, ...]) -> "Engine | None":
        is_configured, engine = self._engine_settings == settings, self._engine
        return engine if is_configured and engine and not engine.is_stale else None

    @property
    def model_id(self) -> str:
        """The model's hub id or directory."""
        return str(getattr(self.model, "name_or_path", self.model))

    def get_context_window(self) -> int:
        """Return the model's context window, or the field's if lower. Loads the weights."""
        return self.engine.loaded_model.get_context_window(self)

    def build_request(self, messages: Messages, **settings: Any) -> Request:
        """Build a request from this model's settings, overridden by ``settings``."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        defaults = {name: getattr(self, name) for name in (*Sampling.model_fields, "steering")}
        if self.chat_template_kwargs and isinstance(settings.get("chat_template_kwargs"), dict):
            variables = self.chat_template_kwargs | settings["chat_template_kwargs"]
            settings["chat_template_kwargs"] = variables
        return Request.build(messages=messages, **defaults | settings)

    def submit(self, messages: Messages, **settings: Any) -> Stream:
        """Queue a request and return its stream. Invalid input raises before generation."""
        request = self.build_request(messages, **settings)
        return self.engine.submit(request)

    async def asubmit(self, messages: Messages, **settings: Any) -> Stream:
        """Run ``submit`` in a thread, so loading and identification do not block the loop."""
        return await asyncio.to_thread(self.submit, messages, **settings)

    def answer_request(
        self, request: Request, send: Callable[[Delta], None] | None = None
    ) -> Program[Answer]:
        """Submit ``request`` from a program. ``send`` receives the deltas."""

        def send_delta(event: Event) -> None:
            if send and not isinstance(event, Answer):
                send(event)

        return (yield from read_stream(lambda: self.engine.submit(request), send_delta)).result()

    def use_backend[T](
        self,
        create_program: Callable[[Backend], Program[T]],
        request: Request | None = None,
        plan: Plan | None = None,
    ) -> Program[T]:
        """Run a program on the engine, which steers only with ``request`` and its ``plan``."""
        engine = yield from call_function(lambda: self.engine)
        backend = yield from call_function(lambda: engine.create_backend(request, plan))
        return (yield from engine.schedule_program(create_program(backend)))

    def calibrate(self, *, learn: bool = False) -> HeadProfile:
        """Rank the attention heads, run the self-check, and store the head profile.

        With ``learn``, also fit a strength for each head.
        """
        from ata_integrations.calibration import calibrate_model

        engine = self.engine
        profile = calibrate_model(engine, learn=learn)
        profile.save()
        engine.profile = profile
        return profile

    def migrate_profile(self, path: str | Path | None = None) -> HeadProfile:
        """Rewrite a format 1 head profile in format 2, valid only for this model's weights.

        ``path`` defaults to the stored profile. Call this on the model that was calibrated.
        """
        engine = self.engine
        profile = migrate_profile_file(engine.loaded_model.weight_signature, path)
        engine.profile = None
        return profile
