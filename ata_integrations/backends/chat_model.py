"""Any framework's chat model as a `Model`. An adapter only opens and converts its streams."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from ata_integrations.backends.chat_backend import ChatBackend, ChatClient
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Backend, Program
from ata_integrations.execution.driver import call_function
from ata_integrations.execution.executor import PlanExecutor
from ata_integrations.execution.identification import identify_request
from ata_integrations.planning.plan import Plan
from ata_integrations.planning.planner import build_plan
from ata_integrations.protocol.outputs import Answer, Delta
from ata_integrations.protocol.request import Request

DEFAULT_MAX_CONCURRENCY = 8


@dataclass(kw_only=True)
class ChatModel(ChatClient):
    """Runs plans as separate requests, without access to attention."""

    model_id: str
    max_concurrency: int
    """The limit on the simultaneous requests of one call."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The `Request` fields that are bound to the framework's model."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_concurrency, int) or self.max_concurrency < 1:
            raise RequestError(
                f"max_concurrency must be a positive integer, got {self.max_concurrency!r}."
            )

    def build_request(self, messages: Any, **settings: Any) -> Request:
        """Build a request. A sampling setting of ``None`` leaves the model's own in effect."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = Request.build(messages=messages, **{**self.defaults, **settings})
        if not request.messages:
            raise RequestError("messages is empty.")
        if request.steering.requires_profile:
            raise RequestError(
                f"steering={request.steering.mode!r} steers attention heads, which is not "
                f"possible in {self.model_id}. Use 'auto', 'concurrent' or 'off'."
            )
        return request

    def answer_request(
        self, request: Request, send: Callable[[Delta], None] | None = None
    ) -> Program[Answer]:
        """Identify, plan and answer ``request``. ``send`` receives the deltas."""
        plan = yield from call_function(lambda: build_plan(request, identify_request(request)))

        def execute_plan(backend: Backend) -> Program[Answer]:
            return PlanExecutor(plan, request, backend, send or (lambda _: None)).run()

        return (yield from self.use_backend(execute_plan))

    def use_backend[T](
        self,
        create_program: Callable[[Backend], Program[T]],
        request: Request | None = None,
        plan: Plan | None = None,
    ) -> Program[T]:
        """Run a program on a new backend. An `Answer` that it returns gets the backend's usage."""
        backend = ChatBackend(self)
        result = yield from create_program(backend)
        return cast(T, backend.finish_answer(result)) if isinstance(result, Answer) else result
