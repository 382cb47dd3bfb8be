"""Batching, failures and limits of a model that runs on its own `generate`."""

import pytest

from ata_integrations.errors import GenerationError, ModelError, ProfileError
from tests.backends.models import create_llm
from tests.prompts import PARALLEL, generate_answer
from tests.tiny import make_model


@pytest.fixture
def llm():
    return create_llm(make_model("stablelm"), max_tokens=8)


def add_embedding_hook(llm, hook):
    embeddings = llm.engine.loaded_model.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))


def test_isolated_subtasks_share_one_batch(llm):
    batch_sizes = []
    add_embedding_hook(llm, lambda token_ids: batch_sizes.append(len(token_ids)))
    assert generate_answer(llm, PARALLEL).report["mode"] == "concurrent"
    assert batch_sizes[0] == 3


def test_failing_row_fails_only_its_request(llm):
    expected, bad_id = llm.submit("Hello").result().text, llm.engine.tokenizer.encode("~")[0]

    def reject_bad_prompt(token_ids):
        if token_ids.shape[1] > 1 and (token_ids[:, :9] == bad_id).any():
            raise RuntimeError("Broken")

    add_embedding_hook(llm, reject_bad_prompt)
    with llm.engine.scheduler._condition:  # Both requests join the same batch.
        bad, good = llm.submit("~~~~~"), llm.submit("Hello")
    assert good.result().text == expected
    with pytest.raises(GenerationError, match="Broken"):
        bad.result()


def test_head_steering_and_calibration_are_rejected(llm):
    with pytest.raises(ProfileError, match="not possible in this model"):
        generate_answer(llm, PARALLEL, steering="paper")
    with pytest.raises(ModelError, match="cannot be steered"):
        llm.calibrate()
