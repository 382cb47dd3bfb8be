import pytest
from llama_index.core import Settings
from llama_index.core.prompts import PromptTemplate
from llama_index.core.query_engine import RetrieverQueryEngine

from tests.llama_index.utils import PASSAGES, KeywordRetriever, create_default_engine


def test_settings_llm_installs_model_tokenizer(llm):
    Settings.tokenizer("Loads the stock tokenizer.")
    Settings.llm = llm
    assert llm.metadata
    assert len(Settings.tokenizer("Ünïcödé text")) == llm.engine.count_tokens("Ünïcödé text")


def test_user_tokenizer_is_not_replaced(llm):
    Settings.llm, Settings.tokenizer = llm, str.split
    assert llm.metadata
    assert Settings.tokenizer is str.split


def test_synthesizer_splits_long_passages_to_fit_context_window(llm, requests, monkeypatch):
    monkeypatch.setitem(PASSAGES, "Peru", "international " * (llm.engine.context_window // 13))
    Settings.llm = llm
    RetrieverQueryEngine.from_args(KeywordRetriever()).query("Where is Peru?")
    assert len(requests) > 1


@pytest.mark.parametrize("system_prompt", [None, "Be brief. " * 20])
def test_tree_summarize_with_custom_template_reserves_max_tokens(
    llm, requests, monkeypatch, system_prompt
):
    monkeypatch.setitem(PASSAGES, "Peru", "a " * llm.engine.context_window)
    llm.system_prompt, Settings.llm = system_prompt, llm
    template = PromptTemplate("{context_str}\n{query_str}")
    engine = create_default_engine(llm, response_mode="tree_summarize", summary_template=template)
    engine.query("Where is Peru?")
    longest_request = max(requests, key=lambda request: len(request.messages[-1].content))
    prompt_token_count = llm.engine.submit(longest_request).result().input_tokens
    assert 0 <= llm.engine.context_window - prompt_token_count - llm.max_tokens < 50
