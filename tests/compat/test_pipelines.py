import pytest
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from pydantic import ValidationError

from ata_integrations.langchain import ChatATA


def test_pipeline_gives_reply_of_chat_hugging_face(tiny_model_directory):
    keywords = {"max_new_tokens": 9, "do_sample": False, "repetition_penalty": 1.5}
    keywords = {"pipeline_kwargs": keywords | {"return_full_text": False}}
    llm = HuggingFacePipeline.from_model_id(tiny_model_directory, "text-generation", **keywords)
    expected = ChatHuggingFace(llm=llm).invoke("Hello").text
    assert ChatATA(llm=llm).invoke("Hello").text == expected
    by_id = ChatATA.from_model_id(
        tiny_model_directory, "text-generation", dtype="float32", **keywords
    )
    assert by_id.invoke("Hello").text == expected
    assert ChatATA(llm=llm, max_tokens=3).max_tokens == 3


def test_other_llm_is_rejected():
    with pytest.raises(ValidationError, match="llm must be a HuggingFacePipeline"):
        ChatATA(llm=object())
