import pytest
from llama_index.core.base.base_selector import BaseSelector, SelectorResult, SingleSelection
from llama_index.core.query_engine import SubQuestionQueryEngine
from llama_index.core.schema import QueryBundle
from llama_index.core.tools import QueryEngineTool, ToolMetadata

from ata_integrations.llama_index import ATAQuestionGenerator
from tests.annotated import annotate_list
from tests.llama_index.utils import PASSAGES, create_default_engine

QUERY = annotate_list("Who wrote Emma?", "What is the capital of Peru?")


class NameSelector(BaseSelector):
    def _select(self, choices, query):
        index = next(n for n, tool in enumerate(choices) if tool.name in query.query_str)
        return SelectorResult(selections=[SingleSelection(index=index, reason="named")])

    _aselect = _get_prompts = _update_prompts = None


@pytest.mark.parametrize(
    ("selector", "expected"),
    [(None, ["Emma", "Peru", "Emma", "Peru"]), (NameSelector(), ["Emma", "Peru"])],
)
async def test_questions_are_routed_to_all_or_selected_tools(selector, expected):
    tools = [ToolMetadata(name=name, description=name) for name in PASSAGES]
    questions = await ATAQuestionGenerator(selector).agenerate(tools, QueryBundle(QUERY))
    assert [question.tool_name for question in questions] == expected
    assert questions[0].sub_question == "Who wrote Emma?"
    assert questions[-1].sub_question == "What is the capital of Peru?"


def test_dependent_question_is_merged_with_its_dependency():
    text = "Who wrote Emma? Where was she born?"
    tools = [ToolMetadata(name="notes", description="")]
    [question] = ATAQuestionGenerator().generate(tools, QueryBundle(text))
    assert question.sub_question == text


def test_generator_works_in_sub_question_engine(llm, engine_stub):
    engine = SubQuestionQueryEngine.from_defaults(
        [QueryEngineTool.from_defaults(create_default_engine(llm), name="notes")],
        llm=llm,
        question_gen=ATAQuestionGenerator(),
        use_async=False,
        verbose=False,
    )
    engine.query(QUERY)
    assert "Sub question: Who wrote Emma?\nResponse: Austen" in engine_stub.prompts[-1]
    assert "Response: Lima" in engine_stub.prompts[-1]


def test_query_over_limits_is_one_question():
    text = "\n".join(f"{n}. What is {n} + 1?" for n in range(1, 999))
    tools = [ToolMetadata(name="notes", description="")]
    [question] = ATAQuestionGenerator().generate(tools, QueryBundle(text))
    assert question.sub_question == text
