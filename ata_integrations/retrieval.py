"""`Retrieval`, which plans a query with retrieval steps and runs that plan on a model."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ata_integrations.errors import RequestError, StructureError
from ata_integrations.execution import driver
from ata_integrations.execution.backend import Backend, Model, Program
from ata_integrations.execution.executor import PlanExecutor
from ata_integrations.execution.identification import identify_request
from ata_integrations.execution.search import BuildPrompt, SearchRunner
from ata_integrations.planning.searches import build_retrieval_plan
from ata_integrations.protocol.outputs import Answer, Delta
from ata_integrations.protocol.request import Message, Request
from ata_integrations.steering.settings import Steering
from ata_integrations.structure import Structure


@dataclass(frozen=True)
class Retrieved[P]:
    """The passages found so far. Always the first event, and sent again after later searches."""

    sources: tuple[tuple[P, ...], ...]
    """One entry for each sub-task, or a single one for a query without structure."""


@dataclass(frozen=True)
class SourcedAnswer[P](Answer, Retrieved[P]):
    """The whole reply, with its ``sources``. Always the last event."""


def default_prompt(question: str, passages: Sequence[str]) -> list[Message]:
    """The messages that ask ``question`` about ``passages``."""
    context = "\n\n".join(passages)
    content = f"Passages:\n\n{context}\n\nAnswer from the passages above.\n\n{question}"
    return [Message(role="user", content=content)]


@dataclass(frozen=True)
class Retrieval[P]:
    """A model and a retriever of passages of any type ``P``, which runs in the caller's thread."""

    model: Model
    retrieve: Callable[[str], Sequence[P]]
    aretrieve: Callable[[str], Awaitable[Sequence[P]]] | None = None
    """For async callers. By default ``retrieve`` in a thread."""
    text_of: Callable[[P], str] = str
    prompt: BuildPrompt = default_prompt
    """Its last message must hold the question word for word. Earlier turns are the history."""
    rewrite_queries: bool = True
    """Whether the model may write search queries, to resolve a follow-up or split a question."""

    def stream(self, query: str | Structure, **settings: Any) -> Generator[Delta | Retrieved[P]]:
        """The reply's events; ``settings`` are a request's. Closing it cancels every sequence."""
        return driver.stream_program(partial(self._answer_query, query, settings))

    def astream(
        self, query: str | Structure, **settings: Any
    ) -> AsyncGenerator[Delta | Retrieved[P]]:
        """``stream``, without blocking the event loop."""
        return driver.astream_program(partial(self._answer_query, query, settings))

    def answer(self, query: str | Structure, **settings: Any) -> SourcedAnswer[P]:
        """Wait for the whole reply."""
        return driver.run_program(self._answer_query(query, settings, lambda _: None))

    async def aanswer(self, query: str | Structure, **settings: Any) -> SourcedAnswer[P]:
        """``answer``, without blocking the event loop."""
        return await driver.arun_program(self._answer_query(query, settings, lambda _: None))

    def _answer_query(
        self, query: str | Structure, settings: dict[str, Any], send: driver.Send
    ) -> Program[SourcedAnswer[P]]:
        if isinstance(query, Structure):
            query, settings = query.text, settings | {"structure": query}
        if not query.strip():
            raise RequestError("The query is empty.")
        request = self.model.build_request(query, **settings)
        conversation = request.model_copy(update={"messages": tuple(self.prompt(query, []))})
        structure = yield from driver.call_function(partial(_identify_query, query, conversation))
        plan = build_retrieval_plan(request, structure)

        def execute_plan(backend: Backend) -> Program[SourcedAnswer[P]]:
            prepared = backend.prepare_request(conversation)
            searcher = SearchRunner(
                plan,
                prepared,
                backend,
                retrieve=self._retrieve_passages,
                text_of=self.text_of,
                build_prompt=self.prompt,
                on_update=lambda sources: send(Retrieved(sources)),
                can_rewrite=self.rewrite_queries,
            )
            answer = yield from PlanExecutor(plan, prepared, backend, send, (), searcher).run()
            return SourcedAnswer(sources=searcher.get_sources(), **vars(answer))

        return (yield from self.model.use_backend(execute_plan, request, plan))

    def _retrieve_passages(self, query: str) -> Program[Sequence[P]]:
        aretrieve = partial(self.aretrieve, query) if self.aretrieve else None
        return driver.call_function(partial(self.retrieve, query), aretrieve)


def _identify_query(query: str, conversation: Request) -> Structure:
    """Identify ``query`` within its prompt, whose other text may constrain the reply."""
    if (given := conversation.structure) and given.text not in query:
        raise StructureError(
            f"The structure does not match the query: "
            f"structure.text ({given.text[:60]!r}) is not a substring of it."
        )
    fields = {"instruction": query, "steering": Steering()}
    structure = identify_request(conversation.model_copy(update=fields))
    return structure if structure.text else Structure(text=query)
