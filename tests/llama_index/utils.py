from typing import Literal

from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool

PASSAGES = {"Emma": "1. Read Austen.\n2. Praise her.\n3. Rest.", "Peru": "Lima is the capital."}


def switch_lamp(state: Literal["on", "off"]) -> str:
    """Switch the lamp."""
    return f"The lamp is {state}."


def move_door(state: Literal["open", "shut"]) -> str:
    """Move the door."""
    return f"The door is {state}."


TOOLS = [FunctionTool.from_defaults(function) for function in (switch_lamp, move_door)]


class KeywordRetriever(BaseRetriever):
    def _retrieve(self, query_bundle):
        return [
            NodeWithScore(node=TextNode(id_=key, text=text), score=len(text) / 100)
            for key, text in PASSAGES.items()
            if key in query_bundle.query_str
        ]


def create_default_engine(llm, **options):
    return RetrieverQueryEngine.from_args(KeywordRetriever(), llm=llm, **options)
