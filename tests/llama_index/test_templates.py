import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.prompts import PromptTemplate, default_prompts
from llama_index.core.prompts.default_prompt_selectors import DEFAULT_REFINE_PROMPT_SEL

from tests.annotated import annotate_list
from tests.llama_index.utils import PASSAGES, create_default_engine

QUERY = annotate_list("Who wrote Emma?", "What is the capital of Peru?")


@pytest.mark.parametrize("mode", ["compact", "tree_summarize", "simple_summarize"])
@pytest.mark.parametrize("streaming", [False, True])
def test_default_engine_steers_only_on_query(llm, requests, mode, streaming):
    str(create_default_engine(llm, response_mode=mode, streaming=streaming).query(QUERY))
    assert [request.instruction for request in requests] == [QUERY]


def test_report_lists_query_subtasks_and_excludes_passages(llm):
    messages = llm._get_messages(
        default_prompts.DEFAULT_TEXT_QA_PROMPT, query_str=QUERY, context_str=PASSAGES["Emma"]
    )
    parts = llm.chat(messages).additional_kwargs["ata"]["subtasks"]
    assert [part["text"] for part in parts] == ["Who wrote Emma?", "What is the capital of Peru?"]


@pytest.mark.parametrize(
    "template",
    [
        DEFAULT_REFINE_PROMPT_SEL,
        default_prompts.DEFAULT_CHOICE_SELECT_PROMPT,
        default_prompts.DEFAULT_SUMMARY_PROMPT,
        default_prompts.DEFAULT_TEXT_TO_SQL_PROMPT,
    ],
)
def test_non_answering_templates_disable_steering(llm, requests, template):
    llm.predict(template, **dict.fromkeys(template.template_vars, QUERY))
    assert requests[0].steering.mode == "off"


def test_custom_template_is_identified_in_full(llm, requests):
    llm.predict(PromptTemplate("1. Name a {thing}.\n2. Name a city."), thing="river")
    assert (requests[0].steering.mode, requests[0].instruction) == ("auto", None)


def test_react_prompt_disables_steering(llm, requests):
    header = ChatMessage(role="system", content="Thought: ...\nAction: ...\nAction Input: ...")
    llm.chat([header, ChatMessage(content=QUERY)])
    assert requests[0].steering.mode == "off"
