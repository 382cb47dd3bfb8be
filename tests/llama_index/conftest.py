import llama_index.core
import pytest
from llama_index.core import Settings

from ata_integrations.llama_index import ATA
from tests.scripted_engine import ScriptedEngine


@pytest.fixture(autouse=True)
def reset_settings(monkeypatch):
    for name in vars(Settings):
        monkeypatch.setattr(Settings, name, None)
    monkeypatch.setattr(llama_index.core, "global_tokenizer", None)


@pytest.fixture
def llm(tiny):
    return ATA(model=tiny.model, dtype=tiny.dtype, device=tiny.device, max_tokens=12, temperature=0)


@pytest.fixture
def requests(llm, monkeypatch):
    """The requests submitted to the engine."""
    submitted, submit = [], llm.engine.submit

    def record_request(request, **options):
        submitted.append(request)
        return submit(request, **options)

    monkeypatch.setattr(llm.engine, "submit", record_request)
    return submitted


@pytest.fixture
def tool_llm(llm):
    """A model whose `max_tokens` fits a tool call or a JSON object."""
    return llm.model_copy(update={"max_tokens": 120})


@pytest.fixture
def engine_stub(llm, monkeypatch):
    llm.max_tokens = None
    return ScriptedEngine(llm.engine, monkeypatch, {"Emma?": "Austen", "Peru?": "Lima"})
