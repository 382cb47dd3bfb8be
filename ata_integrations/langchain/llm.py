"""The LangChain string-in, string-out model."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing
from itertools import batched
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM, LanguageModelInput
from langchain_core.outputs import Generation, GenerationChunk, LLMResult
from langchain_core.runnables import Runnable, RunnableConfig
from pydantic import ConfigDict, PrivateAttr

from ata_integrations.langchain.base import BaseATA
from ata_integrations.langchain.messages import build_response_metadata, build_usage_metadata
from ata_integrations.protocol.outputs import Answer, Event, TextDelta
from ata_integrations.protocol.request import Request


class ATALLM(BaseATA[str], BaseLLM):
    """`ChatATA` for code that expects strings. Each prompt is sent as a user message.

    The `ata` report and the usage are in each generation's `generation_info`.
    """

    model_config = ConfigDict(extra="forbid")

    _call_params: dict[str, Any] = PrivateAttr(default_factory=dict)

    def generate(self, *args: Any, **kwargs: Any) -> LLMResult:
        """Generate replies to several prompts in shared forward passes."""
        return BaseLLM.generate(self._copy_with_cache_key(kwargs), *args, **kwargs)

    async def agenerate(self, *args: Any, **kwargs: Any) -> LLMResult:
        """Run `generate` without blocking the event loop."""
        llm = await asyncio.to_thread(self._copy_with_cache_key, kwargs)
        return await BaseLLM.agenerate(llm, *args, **kwargs)

    async def abatch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        """Decode `inputs` in shared forward passes. Each succeeds or fails independently."""
        return await Runnable.abatch(
            self, inputs, config, return_exceptions=return_exceptions, **kwargs
        )

    @property
    def _llm_type(self) -> str:
        return "ata"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return super()._identifying_params | self._call_params

    def _copy_with_cache_key(self, kwargs: dict[str, Any]) -> ATALLM:
        """Return a copy whose `_identifying_params` cover the call; `BaseLLM` omits `kwargs`."""
        settings = self._translate_call_keywords(kwargs)
        names = sorted(settings.keys() & {"model", "n", *Request.model_fields})
        params = {name: settings[name] for name in names}
        if self._is_cache_enabled():
            params = self._get_cache_params(params)
        llm = self.model_copy()
        llm._call_params = params
        return llm

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        with ExitStack() as stack:
            streams = [
                stack.enter_context(self._submit_request(prompt, stop, **choice))
                for prompt in prompts
                for choice in self._split_choices(kwargs)
            ]
            events = [event for stream in streams for event in self._read_events(stream)]
        return self._build_result(events, kwargs)

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        with ExitStack() as stack:
            streams = [
                stack.enter_context(await self._asubmit_request(prompt, stop, **choice))
                for prompt in prompts
                for choice in self._split_choices(kwargs)
            ]
            events = [event for stream in streams async for event in self._aread_events(stream)]
        return self._build_result(events, kwargs)

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        stream = self._submit_request(prompt, stop, **self._split_choices(kwargs)[0])
        for event in self._read_events(stream):
            chunk = self._build_chunk(event, kwargs)
            if run_manager:
                run_manager.on_llm_new_token(chunk.text, chunk=chunk)
            yield chunk

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        stream = await self._asubmit_request(prompt, stop, **self._split_choices(kwargs)[0])
        async with aclosing(self._aread_events(stream)) as events:
            async for event in events:
                chunk = self._build_chunk(event, kwargs)
                if run_manager:
                    await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk

    def _build_chunk(self, event: Event, kwargs: dict[str, Any]) -> GenerationChunk:
        if isinstance(event, Answer):
            return GenerationChunk(
                text="", generation_info=self._build_generation_info(event, kwargs)
            )
        return GenerationChunk(text=event.text if isinstance(event, TextDelta) else "")

    def _build_result(self, events: list[Event], kwargs: dict[str, Any]) -> LLMResult:
        answers = [event for event in events if isinstance(event, Answer)]
        input_token_count = sum(answer.input_tokens for answer in answers)
        output_token_count = sum(answer.output_tokens for answer in answers)
        usage = {
            "prompt_tokens": input_token_count,
            "completion_tokens": output_token_count,
            "total_tokens": input_token_count + output_token_count,
        }
        generations = (
            Generation(
                text=answer.text, generation_info=self._build_generation_info(answer, kwargs)
            )
            for answer in answers
        )
        choice_count = len(self._split_choices(kwargs))
        return LLMResult(
            generations=list(map(list, batched(generations, choice_count, strict=True))),
            llm_output={"token_usage": usage, "model_name": self._get_model_name(kwargs)},
        )

    def _build_generation_info(self, answer: Answer, kwargs: dict[str, Any]) -> dict[str, Any]:
        metadata = build_response_metadata(answer, self._get_model_name(kwargs))
        metadata |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        return metadata | {"usage": build_usage_metadata(answer)}
