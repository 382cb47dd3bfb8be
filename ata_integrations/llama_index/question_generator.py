"""The structure identifier as a question generator for `SubQuestionQueryEngine`."""

import asyncio
from collections.abc import Sequence

from llama_index.core.base.base_selector import BaseSelector
from llama_index.core.prompts.mixin import PromptDictType
from llama_index.core.question_gen.types import BaseQuestionGenerator, SubQuestion
from llama_index.core.schema import QueryBundle
from llama_index.core.tools import ToolMetadata

from ata_integrations.execution.identification import identify_request
from ata_integrations.planning.searches import build_independent_questions
from ata_integrations.protocol.request import Request


class ATAQuestionGenerator(BaseQuestionGenerator):
    """Splits a query into verbatim sub-questions, without calling a language model.

    A dependent question is merged with its dependency, since the engine asks each in isolation.
    """

    def __init__(self, selector: BaseSelector | None = None) -> None:
        """`selector` selects each question's tools. By default, every tool is queried."""
        self._selector = selector

    def generate(self, tools: Sequence[ToolMetadata], query: QueryBundle) -> list[SubQuestion]:
        """Return the query's sub-questions in order, each paired with a tool."""
        request = Request.build(messages=[{"role": "user", "content": query.query_str}])
        return [
            SubQuestion(sub_question=question, tool_name=tool.get_name())
            for question in build_independent_questions(identify_request(request))
            for tool in self._select_tools(question, tools)
        ]

    async def agenerate(
        self, tools: Sequence[ToolMetadata], query: QueryBundle
    ) -> list[SubQuestion]:
        """Run `generate` without blocking the event loop."""
        return await asyncio.to_thread(self.generate, tools, query)

    def _select_tools(self, question: str, tools: Sequence[ToolMetadata]) -> Sequence[ToolMetadata]:
        if self._selector is None or len(tools) == 1:
            return tools
        return [tools[index] for index in self._selector.select(tools, question).inds] or tools

    def _get_prompts(self) -> PromptDictType:
        return {}

    def _update_prompts(self, prompts: PromptDictType) -> None:
        """Do nothing: this generator has no prompts."""
