"""What the executor needs from a model.

A method that runs the model is a `Program`: it yields lists of the backend's own jobs. The
executor only concatenates and forwards those lists, and the backend's driver resumes it when
every job in one has finished. So independent steps run in one batch, without threads.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Protocol

from ata_integrations.execution.generation import Generation
from ata_integrations.planning.plan import Plan
from ata_integrations.protocol.outputs import Answer, Delta
from ata_integrations.protocol.request import Request

type Program[T] = Generator[list[Any], None, T]


class Backend(Protocol):
    """A model, for the duration of one request. It ignores the steering fields of a `Request`."""

    @property
    def supports_masks(self) -> bool:
        """Whether it applies `Generation.masked_indices`. Otherwise their text is removed."""

    def prepare_request(self, request: Request) -> Request:
        """Return ``request`` with the default token limit. Raise if it is invalid or too long."""

    def count_tokens(self, text: str) -> int:
        """Count the tokens of ``text``, without a chat template."""

    def count_prompt_tokens(self, request: Request) -> int:
        """Count the tokens of the rendered ``request``."""

    def generate_text(self, generation: Generation) -> Program[None]:
        """Pass each token to `Generation.add_token`, until the generation has finished.

        The backend applies ``request.max_tokens``, and the executor applies the stop strings. It
        may return early while `Generation.is_paused`; a second call then resumes.
        """

    def classify_options(self, request: Request, options: Sequence[str]) -> Program[list[float]]:
        """Return the probability that the reply starts with each of ``options``, in any case.

        All are 0 if the request does not fit the context window.
        """

    def compute_regrets(self, request: Request, text: str) -> Program[list[float]]:
        """Force ``text`` as the reply, and return each token's regret; ``[]`` if unsupported.

        A regret is the top token's log-probability minus that of the forced token.
        """


class Model(Protocol):
    """A `LocalModel` or a `ChatModel`. The functions of `execution.driver` run its programs."""

    @property
    def model_id(self) -> str:
        """The model's name."""

    def build_request(self, messages: Any, **settings: Any) -> Request:
        """Build a request from the model's settings, overridden by ``settings``."""

    def answer_request(
        self, request: Request, send: Callable[[Delta], None] | None = None
    ) -> Program[Answer]:
        """Identify, plan and answer ``request``. ``send`` receives the deltas."""

    def use_backend[T](
        self,
        create_program: Callable[[Backend], Program[T]],
        request: Request | None = None,
        plan: Plan | None = None,
    ) -> Program[T]:
        """Run a program on a new `Backend`, which steers only with ``request`` and its ``plan``."""


def gather_programs[T](programs: Iterable[Program[T]]) -> Program[list[T]]:
    """Run ``programs`` together, and return their results in order."""
    running = dict(enumerate(programs))
    results: dict[int, T] = {}
    while running:
        jobs = []
        for index, program in list(running.items()):
            try:
                jobs += next(program)
            except StopIteration as stop:
                results[index] = stop.value
                del running[index]
        if jobs:
            yield jobs
    return [results[index] for index in sorted(results)]
