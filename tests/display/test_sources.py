"""`compare` on messages, bound models, other models and chains."""

import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from llama_index.core.llms import ChatMessage

from ata_integrations.display import compare
from ata_integrations.errors import RequestError
from ata_integrations.langchain import ChatATA, create_ata_chain
from tests.annotated import annotate_list

PROMPT = annotate_list("Name a river.", "Name a metal.")
TEMPLATE = ChatPromptTemplate([("system", "Be brief."), ("user", "{question}")])
MESSAGES = [SystemMessage("Be brief."), HumanMessage(PROMPT)]


def assert_only_steering_differs(comparison):
    assert (comparison.plain.text, comparison.steered.text) == ("Fine.", "1. Fine.\n\n2. Fine.")


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize(
    ("wrap_model", "prompt"),
    [
        (lambda llm: llm, MESSAGES),
        (lambda llm: llm, [("user", PROMPT)]),
        (lambda llm: llm.bind(seed=1), TEMPLATE.invoke(PROMPT)),
        (lambda llm: TEMPLATE | llm | StrOutputParser(), {"question": PROMPT}),
        (lambda llm: create_ata_chain(llm, prompt=TEMPLATE), {"question": PROMPT}),
        (lambda llm: TEMPLATE | create_ata_chain(llm), PROMPT),
    ],
)
def test_langchain_models_and_chains(scripted, chat_server, is_served, wrap_model, prompt):
    fields = {name: getattr(scripted.model, name) for name in ("model", "dtype", "device")}
    llm = chat_server.create_langchain_model() if is_served else ChatATA(**fields)
    assert_only_steering_differs(compare(wrap_model(llm), prompt))


def test_llama_index_model_is_compared_greedily(chat_server):
    llm = chat_server.create_llama_index_model()
    assert_only_steering_differs(compare(llm, [ChatMessage(PROMPT)]))
    assert [body["temperature"] for body in chat_server.requests[1:]] == [0, 0, 0]


@pytest.mark.parametrize("llm", ["gpt", TEMPLATE | StrOutputParser()])
def test_object_without_a_model_is_rejected(llm):
    with pytest.raises(RequestError, match="model"):
        compare(llm, PROMPT)
