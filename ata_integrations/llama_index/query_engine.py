"""A query engine that retrieves for each sub-question."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing
from copy import copy
from dataclasses import replace
from typing import Any, Self

from llama_index.core import Settings
from llama_index.core.base.llms.generic_utils import prompt_to_messages
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
)
from llama_index.core.base.response.schema import (
    RESPONSE_TYPE,
    AsyncStreamingResponse,
    StreamingResponse,
)
from llama_index.core.callbacks import CallbackManager, CBEventType, EventPayload
from llama_index.core.llms import LLM
from llama_index.core.llms.callbacks import llm_chat_callback
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.prompts.chat_prompts import CHAT_TEXT_QA_PROMPT
from llama_index.core.prompts.mixin import PromptDictType, PromptMixin, PromptMixinType
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle

from ata_integrations.errors import RequestError
from ata_integrations.llama_index.backend import adapt_model
from ata_integrations.llama_index.llm import ATA
from ata_integrations.llama_index.messages import convert_message
from ata_integrations.llama_index.responses import ResponseAccumulator, build_response_metadata
from ata_integrations.protocol.outputs import Answer, Delta
from ata_integrations.protocol.request import Message
from ata_integrations.retrieval import Retrieval, Retrieved

type _Event = Delta | Retrieved[NodeWithScore]


class ATAQueryEngine(RetrieverQueryEngine):
    """Retrieves for each sub-question, and answers independent ones concurrently.

    A response's `metadata` maps node ids to their metadata, and `"ata"` to the report with
    `"sources"` (the passages of each sub-task), `"usage"` and `"finish_reason"`. When
    streaming, it and `source_nodes` are complete once the stream has ended.
    """

    _response_synthesizer: Any

    def __init__(
        self,
        retriever: BaseRetriever,
        llm: LLM | None = None,
        *,
        streaming: bool = False,
        node_postprocessors: Sequence[BaseNodePostprocessor] | None = None,
        text_qa_template: BasePromptTemplate | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        """`llm` is `Settings.llm` by default. Postprocessors run for each search."""
        if not isinstance(llm := llm or Settings._llm, LLM):
            raise RequestError("ATAQueryEngine requires an LLM as llm or as Settings.llm.")
        if manager := callback_manager or Settings._callback_manager:
            llm.callback_manager = retriever.callback_manager = manager
        synthesizer: Any = _Synthesizer(llm, text_qa_template or CHAT_TEXT_QA_PROMPT, streaming)
        postprocessors = list(node_postprocessors or ())
        super().__init__(retriever, synthesizer, postprocessors, llm.callback_manager)

    @classmethod
    def from_args(  # type: ignore[override]
        cls, retriever: BaseRetriever, llm: LLM | None = None, **options: Any
    ) -> Self:
        """Call the constructor, as for `RetrieverQueryEngine`."""
        return cls(retriever, llm, **options)

    def with_retriever(self, retriever: BaseRetriever) -> Self:
        """Return a copy that queries `retriever`."""
        engine = copy(self)
        engine._retriever = retriever
        return engine

    def update_prompts(self, prompts_dict: PromptDictType) -> None:
        """Replace `text_qa_template`, with or without the `response_synthesizer:` prefix."""
        prompts = {
            name.removeprefix("response_synthesizer:"): prompt
            for name, prompt in prompts_dict.items()
        }
        if unknown_names := sorted(prompts.keys() - {"text_qa_template"}):
            raise RequestError(
                f"ATAQueryEngine supports only text_qa_template, got {', '.join(unknown_names)}."
            )
        self._response_synthesizer.update_prompts(prompts)

    def _query(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        retrieval = self._create_retrieval(query_bundle)
        payload: dict[str, Any] = {EventPayload.QUERY_STR: query_bundle.query_str}
        with self.callback_manager.event(CBEventType.QUERY, payload) as query_event:
            response = self._response_synthesizer.generate_response(retrieval, query_bundle)
            query_event.on_end({EventPayload.RESPONSE: response})
        return response

    async def _aquery(self, query_bundle: QueryBundle) -> RESPONSE_TYPE:
        retrieval = self._create_retrieval(query_bundle)
        payload: dict[str, Any] = {EventPayload.QUERY_STR: query_bundle.query_str}
        with self.callback_manager.event(CBEventType.QUERY, payload) as query_event:
            response = await self._response_synthesizer.agenerate_response(retrieval, query_bundle)
            query_event.on_end({EventPayload.RESPONSE: response})
        return response

    def _create_retrieval(self, query_bundle: QueryBundle) -> Retrieval[NodeWithScore]:
        return self._response_synthesizer.create_retrieval(
            lambda question: self.retrieve(_build_question_bundle(query_bundle, question)),
            aretrieve=lambda text: self.aretrieve(_build_question_bundle(query_bundle, text)),
        )


class _Synthesizer(PromptMixin):
    """What `RetrieverQueryEngine` uses of a synthesizer. Chat engines toggle `_streaming`."""

    def __init__(self, llm: LLM, template: BasePromptTemplate, streaming: bool) -> None:
        self._llm, self._template, self._streaming = llm, template, streaming
        self._model = adapt_model(llm)

    def synthesize(
        self,
        query: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        retrieval = self.create_retrieval(lambda _: nodes, rewrite_queries=False)
        return self.generate_response(retrieval, query, additional_source_nodes or ())

    async def asynthesize(
        self,
        query: QueryBundle,
        nodes: list[NodeWithScore],
        additional_source_nodes: Sequence[NodeWithScore] | None = None,
    ) -> RESPONSE_TYPE:
        retrieval = self.create_retrieval(lambda _: nodes, rewrite_queries=False)
        return await self.agenerate_response(retrieval, query, additional_source_nodes or ())

    def generate_response(
        self,
        retrieval: Retrieval[NodeWithScore],
        query: QueryBundle,
        additional_nodes: Sequence[NodeWithScore] = (),
    ) -> RESPONSE_TYPE:
        events = retrieval.stream(query.query_str)
        builder = _ResponseBuilder(self._llm, next(events), additional_nodes)
        deltas = builder.stream_deltas(query.query_str, events)
        response = StreamingResponse(deltas, builder.nodes, builder.metadata)
        return response if self._streaming else response.get_response()

    async def agenerate_response(
        self,
        retrieval: Retrieval[NodeWithScore],
        query: QueryBundle,
        additional_nodes: Sequence[NodeWithScore] = (),
    ) -> RESPONSE_TYPE:
        is_streaming = self._streaming  # Another task may toggle it during the search.
        events = retrieval.astream(query.query_str)
        builder = _ResponseBuilder(self._llm, await anext(events), additional_nodes)
        deltas = builder.astream_deltas(query.query_str, events)
        response = AsyncStreamingResponse(deltas, builder.nodes, builder.metadata)
        return response if is_streaming else await response.get_response()

    def create_retrieval(
        self, retrieve: Callable[[str], Sequence[NodeWithScore]], **options: Any
    ) -> Retrieval[NodeWithScore]:
        return Retrieval(
            self._model,
            retrieve,
            text_of=lambda node: node.node.get_content(MetadataMode.LLM),
            prompt=self._build_prompt,
            **options,
        )

    def _build_prompt(self, question: str, passages: Sequence[str]) -> list[Message]:
        messages = self._template.format_messages(
            llm=self._llm, context_str="\n\n".join(passages), query_str=question
        )
        return [convert_message(message) for message in self._llm._extend_messages(messages)]

    def _get_prompts(self) -> PromptDictType:
        return {"text_qa_template": self._template}

    def _update_prompts(self, prompts: PromptDictType) -> None:
        self._template = prompts.get("text_qa_template", self._template)

    def _get_prompt_modules(self) -> PromptMixinType:
        return {}


def _build_question_bundle(query_bundle: QueryBundle, question: str) -> QueryBundle:
    """Replace the query with `question`, keeping extra embedding strings such as HyDE's."""
    if question == query_bundle.query_str:
        return query_bundle
    extra_strings = [
        text for text in query_bundle.custom_embedding_strs or () if text != query_bundle.query_str
    ]
    strings = [question, *extra_strings] if extra_strings else None
    return replace(query_bundle, query_str=question, custom_embedding_strs=strings, embedding=None)


class _ResponseBuilder:
    """Updates `nodes` and `metadata` in place from events.

    An `ATA` runs the plan without its chat methods, so its callbacks are sent one chat call.
    """

    def __init__(
        self, llm: LLM, first_event: _Event, additional_nodes: Sequence[NodeWithScore]
    ) -> None:
        self._llm = llm
        self._add_callbacks = llm_chat_callback() if isinstance(llm, ATA) else lambda chat: chat
        self.nodes: list[NodeWithScore] = []
        self.metadata: dict[str, Any] = {}
        self._additional_nodes = additional_nodes
        self._accumulator = ResponseAccumulator()
        self._add_event(first_event)

    def stream_deltas(self, query: str, events: Generator[_Event]) -> Generator[str]:
        @self._add_callbacks
        def stream_chat(_: LLM, messages: Sequence[ChatMessage]) -> ChatResponseGen:
            yield from filter(None, map(self._add_event, events))

        with closing(events):
            chunks = stream_chat(self._llm, prompt_to_messages(query))
            yield from (chunk.delta for chunk in chunks if chunk.delta)

    async def astream_deltas(
        self, query: str, events: AsyncGenerator[_Event]
    ) -> AsyncGenerator[str]:
        @self._add_callbacks
        async def astream_chat(_: LLM, messages: Sequence[ChatMessage]) -> ChatResponseAsyncGen:
            return (chunk async for event in events if (chunk := self._add_event(event)))

        async with aclosing(events):
            async for chunk in await astream_chat(self._llm, prompt_to_messages(query)):
                if chunk.delta:
                    yield chunk.delta

    def _add_event(self, event: _Event) -> ChatResponse | None:
        if not isinstance(event, Retrieved):
            return self._accumulator.add_event(event)
        nodes_by_id = {node.node_id: node for nodes in event.sources for node in nodes}
        self.nodes[:] = [*nodes_by_id.values(), *self._additional_nodes]
        self.metadata |= {node_id: node.metadata for node_id, node in nodes_by_id.items()}
        sources = [
            [
                {"id": node.node_id, "text": node.get_content(), "score": node.score}
                for node in nodes
            ]
            for nodes in event.sources
        ]
        self.metadata["ata"] = {"sources": sources}
        if not isinstance(event, Answer):
            return None
        metadata = build_response_metadata(event)
        self.metadata["ata"] |= metadata.pop("ata") | metadata
        return self._accumulator.add_event(event)
