import copy
import pickle

import torch

from tests.compat.utils import generate_text
from tests.tiny import make_model, make_tokenizer


def test_deepcopy_shares_loaded_model(model_class):
    llm = model_class(
        model=make_model(), tokenizer=make_tokenizer(), model_name="label", max_tokens=2
    )
    generate_text(llm)
    model_copy = copy.deepcopy(llm)
    assert model_copy.model is llm.model and model_copy.engine is llm.engine


def test_pickle_does_not_serialize_weights(llm, monkeypatch):
    generate_text(llm)
    pickled_tensors = []
    for tensor in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setattr(tensor, "__reduce_ex__", lambda *_: pickled_tensors.append(1))
    assert pickle.loads(pickle.dumps(llm)).max_tokens == 6
    assert not pickled_tensors
