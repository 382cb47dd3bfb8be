import pytest

from ata_integrations.langchain import ATALLM, ChatATA
from ata_integrations.llama_index import ATA


@pytest.fixture(params=[ChatATA, ATALLM, ATA])
def model_class(request):
    return request.param


@pytest.fixture
def llm(model_class, tiny):
    return model_class(
        model=tiny.model, dtype="float32", device="cpu", max_tokens=6, temperature=0.5
    )
