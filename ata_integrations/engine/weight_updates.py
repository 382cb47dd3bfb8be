"""Detecting that a caller has trained the model in place."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def count_weight_updates(weights: Iterable[torch.Tensor]) -> int:
    """Return a number that increases whenever one of ``weights`` may have changed.

    It counts the steps of all optimizers too, as a fused one leaves a tensor's version unchanged.
    """
    return sum(weight._version for weight in weights) + _get_step_counter().step_count


@dataclass
class _StepCounter:
    step_count: int = 0

    def record_step(self, *_: object) -> None:
        self.step_count += 1


@cache
def _get_step_counter() -> _StepCounter:
    counter = _StepCounter()
    register_optimizer_step_post_hook(torch.compiler.disable(counter.record_step))
    return counter
