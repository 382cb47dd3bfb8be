"""The engine's request interface, and the registry that holds one engine per model."""

import gc
import hashlib
import os
import weakref
from collections import abc
from collections.abc import Hashable
from contextlib import closing, suppress
from functools import partial
from typing import Any, Self

from ata_integrations.backends import request_probes, validation
from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.backends.steerer_factory import CreateSteerer, SteererFactory, WrapSteerer
from ata_integrations.backends.text_completion import TextCompletion
from ata_integrations.engine import model_loader
from ata_integrations.engine.runner_selection import create_scheduler
from ata_integrations.engine.sequence import Sequence
from ata_integrations.errors import ProfileError
from ata_integrations.execution.backend import Program, gather_programs
from ata_integrations.execution.driver import read_stream
from ata_integrations.execution.executor import PlanExecutor
from ata_integrations.execution.identification import identify_request
from ata_integrations.planning.plan import Plan
from ata_integrations.planning.planner import build_plan
from ata_integrations.protocol.request import Request
from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.steering.profile import HeadProfile, WeightSignature
from ata_integrations.steering.settings import Steering
from ata_integrations.steering.steerer import Steerer


class Engine:
    """Serves concurrent requests on one loaded model."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.loaded_model = loaded_model
        self.tokenizer, self.context_window = loaded_model.tokenizer, loaded_model.context_window
        self.scheduler = create_scheduler(loaded_model.runner)
        self._cached_profile: tuple[HeadProfile | None, WeightSignature | None] = (None, None)

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model class share the engine."""
        return self

    @property
    def is_stale(self) -> bool:
        """Whether the model or tokenizer that this engine was built from has changed."""
        return self.loaded_model.source_monitor.has_changed()

    @property
    def profile(self) -> HeadProfile | None:
        """The stored head profile for the current weights, if any."""
        signature = self.loaded_model.weight_signature
        profile, cached_signature = self._cached_profile
        if profile is None or cached_signature != signature:
            profile = HeadProfile.find(signature)
            self._cached_profile = (profile, signature)
        return profile

    @profile.setter
    def profile(self, profile: HeadProfile | None) -> None:
        self._cached_profile = (profile, self.loaded_model.weight_signature)

    @property
    def profile_digest(self) -> str:
        """The stored head profile's part of the key of a cached reply."""
        profile_json = ""
        with suppress(ProfileError):  # The request raises it again if it requires the profile.
            profile_json = self.profile.model_dump_json() if self.profile else ""
        return hashlib.sha256(profile_json.encode()).hexdigest()

    @property
    def pending(self) -> int:
        """The number of queued and running requests."""
        return self.scheduler.pending

    @property
    def capacity(self) -> int:
        """The upper bound of ``pending``."""
        return self.scheduler.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        self.scheduler.capacity = capacity

    def count_tokens(self, text: str) -> int:
        """Count the tokens of ``text`` without applying the chat template."""
        return len(self.loaded_model.chat_template.encode(text))

    def count_prompt_tokens(self, request: Request) -> int:
        """Count the tokens of the rendered ``request``, with its tools and generation prompt."""
        return self.create_backend().count_prompt_tokens(request)

    def create_backend(
        self, request: Request | None = None, plan: Plan | None = None
    ) -> EngineBackend:
        """Return a backend for `schedule_program`. It steers only with both arguments."""
        model = self.loaded_model
        if request is None or plan is None:
            return EngineBackend(model, lambda *_: Steerer())
        steerers = SteererFactory(model, plan, self._select_profile(request)[0])
        return EngineBackend(model, steerers.create_steerer)

    def schedule_program[T](self, program: Program[T]) -> Program[T]:
        """Adapt ``program`` to `execution.driver`: the sequences of each yield become one job."""
        with closing(program):
            while True:
                try:
                    jobs = next(program)
                except StopIteration as stop:
                    return stop.value
                sequences = [job for job in jobs if isinstance(job, Sequence)]
                other_jobs = [job for job in jobs if not isinstance(job, Sequence)]
                programs: list[Program[Any]] = [(other_jobs for _ in range(1))]
                if sequences:
                    submit = partial(self._submit_group, sequences)
                    programs.insert(0, read_stream(submit, lambda _: None))
                yield from gather_programs(programs)

    def submit(
        self,
        request: Request,
        *,
        wait: bool = True,
        steerer: CreateSteerer | None = None,
        wrap_steerer: WrapSteerer | None = None,
        forced: str | abc.Sequence[int] | None = None,
    ) -> Stream:
        """Validate and queue ``request``. A full queue blocks if ``wait``, else raises `BusyError`.

        For evaluation and plots, ``steerer`` replaces the request's steering, ``wrap_steerer``
        observes or wraps the planned steerers, and ``forced`` is decoded instead of sampled tokens.
        """
        model = self.loaded_model
        if isinstance(forced, str):
            forced = model.chat_template.encode(forced)
        backend = EngineBackend(model, lambda *inputs: steerers.create_steerer(*inputs), forced)
        request = backend.validate_request(request)
        profile, profile_note = self._select_profile(request)
        plan = self._build_plan(request, backend, has_custom_steerer=steerer is not None)
        if forced is not None:
            plan = plan.model_copy(update={"can_redirect": False})
        steerers = SteererFactory(model, plan, profile, steerer, wrap_steerer)
        notes = [profile_note] if profile_note and (plan.steps or model.fallback_reason) else []
        channel = Channel()
        stream = Stream(channel)
        self.scheduler.submit(_run_plan(plan, request, backend, channel, notes), channel, wait=wait)
        return stream

    def submit_text(
        self, prompt: str | abc.Sequence[int], request: Request, *, wait: bool = True
    ) -> Stream:
        """Queue a continuation of ``prompt``, without a chat template or steering."""
        self.loaded_model.validate_token_ids(request.logit_bias or (), "logit_bias")
        channel = Channel()
        completion = TextCompletion(self.loaded_model, prompt, request, channel)
        self.scheduler.validate_token_count(len(completion.prompt_ids))
        stream = Stream(channel)
        self.scheduler.submit(completion.run_program(), channel, wait=wait)
        return stream

    def prefill_tokens(self, token_ids: list[int], steerer: Steerer) -> None:
        """Run a forward pass over ``token_ids`` for ``steerer`` to observe; generate no token."""
        with self._submit_group([Sequence(token_ids, steerer=steerer)]) as stream:
            list(stream)

    def _submit_group(self, sequences: list[Sequence]) -> Stream:
        """Queue ``sequences``. The stream has no events, and ends when they have finished."""
        channel = Channel()
        stream = Stream(channel)
        self.scheduler.submit((sequences for _ in range(1)), channel)
        return stream

    def _build_plan(
        self, request: Request, backend: EngineBackend, *, has_custom_steerer: bool
    ) -> Plan:
        """Plan ``request``, and check that its rendered prompt fits and can be steered."""
        structure, model = identify_request(request), self.loaded_model
        plan = build_plan(request, structure)
        prompt = backend.render_prompt(request, dict(enumerate(step.range for step in plan.steps)))
        validation.validate_prompt_length(len(prompt.tokens), model.get_context_window(request))
        self.scheduler.validate_token_count(len(prompt.tokens))
        if plan.steps and not (prompt.spans and all(prompt.spans)):
            note = "Not steered: the chat template alters or repeats the user message."
            structure = structure.model_copy(update={"notes": (*structure.notes, note)})
        elif not has_custom_steerer:
            return plan
        return build_plan(request.model_copy(update={"steering": Steering(mode="off")}), structure)

    def _select_profile(self, request: Request) -> tuple[HeadProfile | None, str | None]:
        """Return the profile and a note. An unreadable one fails only the modes that need it."""
        steering, note = request.steering, None
        if reason := self.loaded_model.fallback_reason:
            if steering.requires_profile:
                raise ProfileError(
                    f"steering={steering.mode!r} steers attention heads, which is not possible "
                    f"in this model: {reason}."
                )
            return None, f"The model ran on its own `generate`, without attention masks: {reason}."
        try:
            profile = steering.profile or (None if steering.mode == "off" else self.profile)
        except ProfileError:
            if steering.requires_profile:
                raise
            return None, "The stored head profile is unreadable and was ignored."
        validation.validate_profile(profile, request, self.loaded_model)
        if profile and profile.format == 1:
            note = (
                "The head profile has format 1, which identifies only the embeddings. "
                "If it was made for these weights, call `migrate_profile()`."
            )
        elif not profile and steering.mode == "auto":
            note = "This model has no head profile; run `ata calibrate` to create one."
        return profile, note


def _run_plan(
    plan: Plan, request: Request, backend: EngineBackend, channel: Channel, notes: list[str]
) -> Program[None]:
    request = yield from request_probes.resolve_prefill(backend, request)
    request = yield from request_probes.withdraw_repeated_tools(backend, request, notes)
    window = backend.model.get_context_window(request)
    validation.validate_prompt_length(backend.count_prompt_tokens(request), window)
    channel.send((yield from PlanExecutor(plan, request, backend, channel.send, notes).run()))


_engines: weakref.WeakValueDictionary[Hashable, Engine] = weakref.WeakValueDictionary()


def get_shared_engine(
    model: Any,
    tokenizer: Any,
    dtype: str,
    device: str,
    trust_remote_code: bool,
    revision: str | None,
) -> Engine:
    """Return the engine for these settings, building it if it is missing or stale.

    The registry holds weak references. The caller must hold ``LOADING_LOCK``.
    """
    if model_loader.is_name_or_path(model):
        device = model_loader.resolve_device(device)
        dtype = model_loader.resolve_dtype(dtype, device, model)
    options = (dtype, device, trust_remote_code, revision)
    key = (_get_source_key(model), _get_source_key(tokenizer), *options)
    if (engine := _engines.get(key)) is None or engine.is_stale:
        del engine
        gc.collect()  # Free the weights of unreferenced engines before loading more.
        loaded_model = LoadedModel(model, tokenizer, *options)
        engine = _engines[key] = Engine(loaded_model)
    return engine


def _get_source_key(source: Any) -> Hashable:
    """A loaded object is its own key: the reference prevents reuse of its ``id``."""
    if model_loader.is_name_or_path(source):
        return os.path.abspath(source) if os.path.isdir(source) else str(source)
    return source
