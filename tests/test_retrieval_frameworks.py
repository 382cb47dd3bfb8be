"""Each kind of question through both frameworks, on a scripted server that reads its passages."""

import json
import re

import pytest
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine import CondenseQuestionChatEngine
from llama_index.core.llms import MockLLM
from llama_index.core.prompts import PromptTemplate
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode

from ata_integrations.execution.search import DECLINE_INSTRUCTION
from ata_integrations.langchain import create_ata_chain
from ata_integrations.llama_index import ATAQueryEngine
from tests.annotated import annotate
from tests.scripted_model import SUPPORT_PROBE

# The words that a search needs, the passage, and its answer. A search returns the first match.
FACTS = [
    ({"ferry", "cost"}, "The ferry fare is 12 crowns.", "12 crowns"),
    ({"ferry"}, "The ferry leaves at 7:40.", "7:40"),
    ({"Atlas"}, "Mira Holt leads Atlas.", "Mira Holt"),
    ({"billing"}, "Atlas owns billing.", "Atlas"),
    ({"lighthouse"}, "The lighthouse dates from 1874.", "1874"),
    ({"library"}, "The library dates from 1902.", "1902"),
]
REFUSAL = "The passages do not say."


def find_facts(text):
    return [fact for fact in FACTS if fact[0] <= set(re.findall(r"\w+", text))]


def search_passages(query):
    return [passage for _, passage, _ in find_facts(query)[:1]]


class FactRetriever(BaseRetriever):
    def __init__(self, search):
        super().__init__()
        self._search = search

    def _retrieve(self, query_bundle):
        texts = self._search(query_bundle.query_str)
        return [NodeWithScore(node=TextNode(text=text)) for text in texts]


class Reader:
    """Answers a question only if the prompt has its passage. ``needed`` overrides that passage."""

    def __init__(self):
        self.steps, self.standalone_question, self.needed = [], "", {}

    def __call__(self, messages):
        system, text = messages[0]["content"], messages[-1]["content"]
        if system.startswith("Split"):
            return json.dumps({"steps": self.steps})
        if system.startswith("Rewrite"):
            return f"```json\n{json.dumps({'question': self.standalone_question})}\n```"
        if system.startswith("Label"):
            return "Unknown" if text == REFUSAL else "Fact"
        question = re.split(r"passages above\.|Query:", text)[-1]
        facts = next((facts for key, facts in self.needed.items() if key in question), None)
        facts = facts or find_facts(question)[:1]
        is_answered = facts and all(passage in text for _, passage, _ in facts)
        if SUPPORT_PROBE in text:
            return "Yes" if is_answered else "No"
        if is_answered:
            return facts[0][2]
        return REFUSAL if DECLINE_INSTRUCTION in text else "Invented."


@pytest.fixture
def reader(chat_server):
    chat_server.reply = Reader()
    return chat_server.reply


@pytest.fixture(params=["langchain", "llama_index"])
def ask_question(request, chat_server, reader):
    """Return the reply's text, the report, and the passages of each sub-task."""

    def ask_chain(question, history=(), search=search_passages):
        chain = create_ata_chain(chat_server.create_langchain_model(), retriever=search)
        reply = chain.invoke([*history, ("user", question)])
        metadata = reply.response_metadata
        sources = [[item["page_content"] for item in items] for items in metadata["sources"]]
        return reply.text, metadata["ata"], sources

    def ask_chat_engine(question, history=(), search=search_passages):
        llm = chat_server.create_llama_index_model()
        engine = ATAQueryEngine(FactRetriever(search), llm)
        template = PromptTemplate(reader.standalone_question)  # `MockLLM` echoes it.
        reply = CondenseQuestionChatEngine.from_defaults(engine, template, llm=MockLLM()).chat(
            question, [ChatMessage(role=role, content=text) for role, text in history]
        )
        report = reply.sources[0].raw_output.metadata["ata"]
        return str(reply), report, [[item["text"] for item in items] for items in report["sources"]]

    return ask_chain if request.param == "langchain" else ask_chat_engine


@pytest.mark.parametrize(
    "markup",
    [
        "I need <t>the ferry time</t>, <t>the lighthouse age</t> and <t>where the library is</t>.",
        "Give <t>when the ferry goes</t>; <t>the lighthouse's age</t>; <t>the library's</t>",
        "<t>When is the ferry?</t> Also, <t>how old is the lighthouse?</t> <t>And the library?</t>",
    ],
)
def test_every_item_is_answered_from_its_own_passage(ask_question, markup):
    _, report, sources = ask_question(annotate(markup))
    assert [subtask["answer"] for subtask in report["subtasks"]] == ["7:40", "1874", "1902"]
    assert sources == [[FACTS[index][1]] for index in (1, 4, 5)]


@pytest.mark.parametrize("question", ["How much is it?", "And the price?", "What does that cost?"])
def test_follow_up_is_searched_with_its_history(ask_question, reader, question):
    reader.standalone_question, reader.needed = "What does the ferry cost?", {question: FACTS[:1]}
    text, _, [passages] = ask_question(
        question, [("user", "When is the ferry?"), ("assistant", "At 7:40.")]
    )
    assert (text, passages) == ("12 crowns", [FACTS[0][1]])


@pytest.mark.parametrize("is_decomposed", [True, False])
@pytest.mark.parametrize(
    ("question", "steps", "indices"),
    [
        ("Who runs the team that owns billing?", ["Who owns billing?", "Who leads #1?"], (2, 3)),
        ("Name the head of the billing team.", ["Who owns billing?", "Who leads #1?"], (2, 3)),
        ("Is the lighthouse older than the library?", ["The lighthouse?", "The library?"], (4, 5)),
        ("Which came first, library or lighthouse?", ["The library?", "The lighthouse?"], (4, 5)),
    ],
)
def test_two_hops_or_a_comparison_find_both_passages(
    ask_question, reader, question, steps, indices, is_decomposed
):
    facts = [FACTS[index] for index in indices]
    reader.steps, reader.needed = steps if is_decomposed else [question], {question: facts}
    text, report, [passages] = ask_question(question)
    assert (text, set(passages)) == (facts[0][2], {passage for _, passage, _ in facts})
    assert any(note.startswith("Decomposed") for note in report["notes"]) == is_decomposed


def test_question_that_the_first_search_settles_is_not_decomposed(ask_question, chat_server):
    assert ask_question("When is the ferry?")[0] == "7:40"
    assert len(chat_server.requests) == 2  # The check of the passages, and the answer.


def test_unanswerable_subtask_is_declined_and_reported(ask_question):
    text, report, _ = ask_question(annotate("<t>When is the ferry?</t> <t>Who is the mayor?</t>"))
    assert text == f"7:40\n\n{REFUSAL}"
    assert [subtask["status"] for subtask in report["subtasks"]] == ["answered", "declined"]


def test_error_of_a_later_search_reaches_the_caller(ask_question, reader):
    def search_until_second_hop(query):
        if "Atlas" in query:
            raise ValueError("The index is offline.")
        return search_passages(query)

    question = "Who runs the billing team?"
    reader.steps, reader.needed = ["Who owns billing?", "Who leads #1?"], {question: FACTS[2:4]}
    with pytest.raises(ValueError, match="offline"):
        ask_question(question, search=search_until_second_hop)
