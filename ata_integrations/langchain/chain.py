"""A chain that identifies or plans a request's structure, optionally retrieves, and answers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.prompts import BasePromptTemplate
from langchain_core.retrievers import RetrieverLike
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.base import coerce_to_runnable

from ata_integrations.errors import StructureLimitError
from ata_integrations.langchain import chain_input
from ata_integrations.langchain.base import BATCH_THREAD_COUNT
from ata_integrations.langchain.chain_input import Conversation
from ata_integrations.langchain.chain_model import ChainChatModel
from ata_integrations.langchain.identifier import NO_STREAM_CONFIG
from ata_integrations.model import LocalModel
from ata_integrations.planning.steps import convert_plan
from ata_integrations.structure import Structure


def create_ata_chain(
    llm: Runnable[LanguageModelInput, AIMessage],
    *,
    retriever: RetrieverLike | Callable[[str], Any] | None = None,
    planner: Runnable[Any, Any] | Callable[[Any], Any] | None = None,
    prompt: BasePromptTemplate | None = None,
    max_concurrency: int | None = None,
) -> Runnable[Any, AIMessage]:
    """Create a chain that finds the structure of the last user message and has `llm` answer it.

    Args:
        llm: Any chat model. It may have tools or settings bound.
        retriever: A runnable or function that returns documents or strings. It is queried once per
            sub-question; a dependent one is queried after the answers it depends on.
            `response_metadata["sources"]` lists each sub-task's documents.
        planner: Replaces the identifier, and returns a `Structure` or steps. One that starts with a
            model or a template receives the conversation, as does a function whose parameter is
            named `messages`. Any other receives the user's text.
        prompt: The template for the input, which may then be a dict of its variables. With a
            retriever, its variable `context` receives the passages.
        max_concurrency: The limit on one call's simultaneous requests to a model other than
            `ChatATA`. Defaults to 8, or to 1 for a model without an async client.
    """
    chain = ATAChain(llm, retriever, planner, prompt, max_concurrency)
    return chain.with_config(max_concurrency=BATCH_THREAD_COUNT) if chain.is_local else chain


class ATAChain(RunnableLambda[Any, Any]):
    """Maps its input to the model call that answers it, which LangChain then runs or streams."""

    def __init__(
        self,
        llm: Runnable,
        retriever: Any,
        planner: Any,
        prompt: BasePromptTemplate | None,
        max_concurrency: int | None,
    ) -> None:
        super().__init__(self._route_input, self._aroute_input, name="ATAChain")
        self.llm, self._prompt, self._has_retriever = llm, prompt, retriever is not None
        self.is_local = isinstance(chain_input.get_first_step(llm), LocalModel)
        if prompt is not None:
            chain_input.validate_prompt(prompt, has_retriever=self._has_retriever)
        self._planner = None if planner is None else coerce_to_runnable(planner)
        self._model = llm
        if self._has_retriever or not self.is_local:
            search = coerce_to_runnable(retriever) if self._has_retriever else None
            self._model = ChainChatModel.from_llm(llm, search, max_concurrency)

    def _route_input(self, model_input: Any, **kwargs: Any) -> Runnable:
        conversation, plan = self._build_conversation(model_input), None
        if self._planner and conversation.question:
            with suppress(StructureLimitError):  # The model answers, and reports the reason.
                planner_input = chain_input.build_planner_input(self._planner, conversation)
                plan = self._planner.with_config(NO_STREAM_CONFIG).invoke(planner_input)
        return self._bind_plan(conversation, plan, kwargs)

    async def _aroute_input(self, model_input: Any, **kwargs: Any) -> Runnable:
        conversation, plan = self._build_conversation(model_input), None
        if self._planner and conversation.question:
            with suppress(StructureLimitError):
                planner_input = chain_input.build_planner_input(self._planner, conversation)
                plan = await self._planner.with_config(NO_STREAM_CONFIG).ainvoke(planner_input)
        return self._bind_plan(conversation, plan, kwargs)

    def _build_conversation(self, model_input: Any) -> Conversation:
        return chain_input.build_conversation(
            model_input, self._prompt, has_retriever=self._has_retriever
        )

    def _bind_plan(self, conversation: Conversation, plan: Any, kwargs: dict[str, Any]) -> Runnable:
        settings: dict[str, Any] = {}
        if plan is not None:
            conversation, settings["structure"] = self._apply_plan(conversation, plan)
        if conversation.instruction is not None:
            settings["instruction"] = conversation.instruction
        messages = conversation.messages
        return RunnableLambda(lambda _: messages) | self._model.bind(**settings | kwargs)

    def _apply_plan(self, conversation: Conversation, plan: Any) -> tuple[Conversation, Structure]:
        """Return the conversation with the plan's steps in its question, and their structure."""
        text = conversation.question
        # As shared context, the request would be part of every query and make their results equal.
        structure = convert_plan(plan, "" if self._has_retriever else text) or Structure(text=text)
        if structure.text in text:
            return conversation, structure
        is_omitted = text.strip() not in structure.text
        prefix = f"{text}\n\n" if is_omitted and not self._has_retriever else ""
        conversation = conversation.replace_question(prefix + structure.text)
        if is_omitted and self._has_retriever:
            messages = _add_request_to_system_message(conversation.messages, text)
            conversation = replace(conversation, messages=messages)
        return conversation, structure


def _add_request_to_system_message(messages: list[BaseMessage], request: str) -> list[BaseMessage]:
    note = f"The user's steps serve this request:\n{request}"
    if isinstance(messages[0], SystemMessage):
        return [SystemMessage(f"{messages[0].text}\n\n{note}"), *messages[1:]]
    return [SystemMessage(note), *messages]
