"""The requests that one method makes to answer one case."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ata_integrations.errors import GenerationError
from ata_integrations.evaluation.cases import Case, Metrics
from ata_integrations.evaluation.results import Result
from ata_integrations.model import LocalModel
from ata_integrations.protocol.outputs import Answer
from ata_integrations.protocol.request import Message, Request
from ata_integrations.protocol.stream import Stream
from ata_integrations.steering.settings import Steering

if TYPE_CHECKING:
    from ata_integrations.backends.steerer_factory import CreateSteerer

_SHARED_FIELDS = (
    "model",
    "tokenizer",
    "dtype",
    "device",
    "trust_remote_code",
    "repetition_penalty",
    "reasoning",
)


class InFlightRequests:
    """Divides wall time equally among concurrent requests, and can cancel them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancel_callbacks: dict[object, Callable[[], object]] = {}
        self._is_cancelled = False
        self._shared_seconds, self._updated_at = 0.0, perf_counter()

    def add_request(self, request_id: object, cancel: Callable[[], object]) -> float:
        """Register a request and return the shared clock's value."""
        with self._lock:
            if self._is_cancelled:
                raise GenerationError("The evaluation was cancelled.")
            seconds = self._advance_clock()
            self._cancel_callbacks[request_id] = cancel
            return seconds

    def remove_request(self, request_id: object) -> float:
        """Unregister a request and return the shared clock's value."""
        with self._lock:
            seconds = self._advance_clock()
            del self._cancel_callbacks[request_id]
            return seconds

    def cancel_requests(self) -> None:
        """Cancel every registered request, and reject new ones."""
        with self._lock:
            self._is_cancelled = True
            for cancel in self._cancel_callbacks.values():
                cancel()

    def _advance_clock(self) -> float:
        now = perf_counter()
        self._shared_seconds += (now - self._updated_at) / max(len(self._cancel_callbacks), 1)
        self._updated_at = now
        return self._shared_seconds


class EvaluationClient:
    """Makes greedy requests for one case and accumulates their usage."""

    def __init__(
        self, llm: LocalModel, case: Case, in_flight: InFlightRequests, direct_result: Result | None
    ) -> None:
        self.llm, self.case = llm, case
        self._in_flight, self._direct_result = in_flight, direct_result
        self.input_tokens = self.output_tokens = 0
        self.seconds = 0.0
        self.is_truncated = False
        self.report: dict[str, Any] = {}
        self.tracked: tuple[int, int] | None = None
        self.metrics: Metrics = {}

    def build_request(self, messages: Sequence[Message] = (), **settings: Any) -> Request:
        """Build a request for `messages`, by default the case's. Steering defaults to off."""
        defaults = {"steering": "off", "temperature": 0, "max_tokens": self.case.budget}
        return self.llm.build_request(messages or self.case.messages, **defaults | settings)

    def create_model[Model: LocalModel](
        self, model_class: type[Model], steering: Steering | None = None
    ) -> Model:
        """Return a greedy `model_class` that shares the weights of `llm`."""
        fields = {name: getattr(self.llm, name) for name in _SHARED_FIELDS}
        budget = self.case.budget
        return model_class(**fields, steering=steering or "off", temperature=0, max_tokens=budget)

    def generate_text(
        self,
        messages: Sequence[Message] = (),
        *,
        steerer: "CreateSteerer | None" = None,
        **settings: Any,
    ) -> str:
        """Submit one request and return the reply's text."""
        request = self.build_request(messages, **settings)
        return self.wait_for_answer(self.llm.engine.submit(request, steerer=steerer)).text

    def get_direct_reply(self) -> str:
        """Return the stored direct reply and add its usage, or generate one."""
        if self._direct_result is None:
            return self.generate_text()
        self.input_tokens += self._direct_result.input_tokens
        self.output_tokens += self._direct_result.output_tokens
        self.seconds += self._direct_result.seconds
        return self._direct_result.answer

    def wait_for_answer(self, stream: Stream) -> Answer:
        """Return the answer of `stream`. It overwrites `is_truncated` and `report`."""
        with stream, self.measure_time(stream.close):
            answer = stream.result()
        self.input_tokens += answer.input_tokens
        self.output_tokens += answer.output_tokens
        self.is_truncated, self.report = answer.finish_reason == "length", dict(answer.report)
        return answer

    @contextmanager
    def measure_time(self, cancel: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Add the block's share of wall time to `seconds`. Cancelling the run calls `cancel`."""
        start_seconds = self._in_flight.add_request(self, cancel)
        try:
            yield
        finally:
            self.seconds += self._in_flight.remove_request(self) - start_seconds
