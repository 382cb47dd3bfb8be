"""A tiny model whose weights do not depend on the version of torch or transformers."""

import numpy as np
import torch

from tests.tiny import make_model


def create_fixed_model():
    model, random_state = make_model(), np.random.RandomState(0)
    with torch.no_grad():
        for _, weight in sorted(model.named_parameters()):
            weight.copy_(torch.from_numpy(random_state.normal(0, 0.2, weight.shape)))
    return model
