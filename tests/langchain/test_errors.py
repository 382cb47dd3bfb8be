import pickle

import pytest
from langchain_core import exceptions

from ata_integrations import errors
from ata_integrations.langchain import ATALLM, ChatATA
from tests.scripted_engine import ScriptedEngine


@pytest.mark.parametrize("model_class", [ChatATA, ATALLM])
@pytest.mark.parametrize(
    ("error", "expected_class", "is_retryable"),
    [
        (errors.RequestError("Bad."), exceptions.ModelInvalidRequestError, False),
        (errors.PromptTooLongError("Long."), exceptions.ContextOverflowError, False),
        (errors.BusyError("Full."), exceptions.ModelRateLimitError, True),
        (errors.GenerationError("Failed."), exceptions.ModelAPIError, True),
        (errors.CutOffError("Truncated.", '{"a'), exceptions.ModelError, False),
        (errors.SchemaViolationError("Invalid."), exceptions.ModelError, False),
    ],
)
async def test_error_in_stream_derives_from_both_hierarchies(
    model_class, settings, monkeypatch, error, expected_class, is_retryable
):
    llm = model_class(**settings)
    ScriptedEngine(llm.engine, monkeypatch, {"Hello": error})
    with pytest.raises(expected_class):
        await llm.ainvoke("Hello")
    with pytest.raises(expected_class) as error_info:
        llm.invoke("Hello")
    raised = pickle.loads(pickle.dumps(error_info.value))
    assert isinstance(raised, type(error)) and raised.is_retryable == is_retryable
    assert (raised.args, vars(raised)) == (error.args, vars(error))


@pytest.mark.parametrize("keywords", [{"num_beams": 4}, {"min_p": 2}, {"n": 0}, {"format": "xml"}])
def test_invalid_keyword_raises_invalid_request_error(chat, keywords):
    with pytest.raises(exceptions.ModelInvalidRequestError, match=next(iter(keywords))):
        chat.invoke("Hello", **keywords)


def test_missing_model_raises_not_found_error(tmp_path):
    with pytest.raises(exceptions.ModelNotFoundError) as error_info:
        ChatATA(model=str(tmp_path / "missing")).invoke("Hello")
    assert isinstance(error_info.value, errors.ModelError)


def test_request_timeout_raises_timeout_error(settings, monkeypatch):
    chat = ChatATA(**settings, request_timeout=(3, 0.01))
    ScriptedEngine(chat.engine, monkeypatch, {"Hello": None})
    with pytest.raises(exceptions.ModelTimeoutError, match=r"0\.01 s"):
        chat.invoke("Hello")
