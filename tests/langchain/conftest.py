import pytest
from langchain_core.callbacks import BaseCallbackHandler

from ata_integrations.langchain import ChatATA


@pytest.fixture(scope="session")
def settings(tiny):
    """Constructor keywords that share the tiny model's engine."""
    shared = {name: getattr(tiny, name) for name in ("model", "tokenizer", "dtype", "device")}
    assert tiny.engine
    return shared | {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def chat(settings):
    return ChatATA(**settings)


class CallbackRecorder(BaseCallbackHandler):
    def __init__(self):
        self.tokens, self.calls, self.errors = [], [], []

    def on_chat_model_start(self, serialized, messages, *, invocation_params, **_):
        self.calls.append(invocation_params | {"messages": messages[0]})

    def on_llm_new_token(self, token, **_):
        self.tokens.append(token)

    def on_llm_error(self, error, **_):
        self.errors.append(error)


@pytest.fixture
def recorder():
    return CallbackRecorder()


@pytest.fixture
def tool_chat(settings):
    """A model whose `max_tokens` fits a tool call or a JSON object."""
    return ChatATA(**settings | {"max_tokens": 250})
