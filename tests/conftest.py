import gc
import os

import pytest
import torch
from hypothesis import settings

from ata_integrations import LocalModel
from tests.annotated import patch_tagger

SMALL_MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Identify by rules only, so that no encoder is downloaded. Slow tests unset this.
os.environ["ATA_IDENTIFY"] = "rules"

# Without a GPU, Triton interprets the CUDA kernels on the CPU. It reads this as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exclude the imported modules from the `gc.collect()` that each model load runs."""
    gc.freeze()


def pytest_unconfigure():
    """Frozen objects are never finalized, which nanobind (used by triton) reports as leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _isolate_ata_home(tmp_path_factory):
    """Set `ATA_HOME` to a temporary directory, so that no test touches the user's profiles."""
    os.environ["ATA_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    from tests.tiny import make_model, make_tokenizer

    directory = tmp_path_factory.mktemp("tiny")
    make_model().save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny(tiny_model_directory):
    """A random two-layer Llama in float32, with a head profile."""
    from tests.tiny import make_profile

    model = LocalModel(model=tiny_model_directory, dtype="float32", device="cpu")
    model.engine.profile = make_profile(model.engine)
    return model


@pytest.fixture(scope="session")
def small():
    return LocalModel(model=SMALL_MODEL_ID)


@pytest.fixture
def scripted(tiny, monkeypatch):
    from tests.scripted_model import ScriptedModel

    return ScriptedModel(tiny, monkeypatch)


@pytest.fixture(autouse=True)
def _select_tagger(request, monkeypatch):
    if request.node.get_closest_marker("slow"):
        monkeypatch.delenv("ATA_IDENTIFY")
    elif "structure" not in request.path.parent.parts[-2:]:
        patch_tagger(monkeypatch)


@pytest.fixture
def chat_server():
    from tests.chat_server import run_chat_server

    with run_chat_server() as server:
        yield server
