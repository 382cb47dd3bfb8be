"""The engine against the paper's equations, written out densely."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface

from ata_integrations import LocalModel
from ata_integrations.engine.scheduler import SchedulerConfig
from ata_integrations.steering.paper import PaperSteerer
from ata_integrations.steering.steerer import TokenLayout
from tests.prompts import BRANCH, PARALLEL, compute_logits
from tests.tiny import make_model, make_tokenizer

ALPHA = math.log(100)
HEADS = ((0, 1), (1, 0), (1, 3))
SPANS = {0: range(4, 12), 1: range(14, 20), 2: range(23, 29)}
PROMPT = 32
TOKENS = torch.randint(3, 259, (48,), generator=torch.Generator().manual_seed(0)).tolist()


def create_steerer(structure=PARALLEL, spans=SPANS, alpha=ALPHA, kind=PaperSteerer):
    strengths = np.zeros((2, 4), np.float32)
    for head in HEADS:
        strengths[head] = alpha
    return kind(TokenLayout(structure, spans, TOKENS[:PROMPT], (2, 4)), strengths, HEADS)


def compute_dense_reference(active_at):
    """Logits and steered heads' mean attention, with M built entry by entry."""
    leaf = {k: i for i, span in SPANS.items() for k in span}
    mask = torch.zeros(len(TOKENS), len(TOKENS))
    for q in range(len(TOKENS)):
        query_leaf = leaf.get(q) if q < PROMPT else active_at[q - PROMPT]
        for k in range(len(TOKENS)):
            if k > q:
                mask[q, k] = -math.inf
            elif query_leaf is not None and leaf.get(k, query_leaf) != query_leaf:
                mask[q, k] = -ALPHA
    causal, attention = mask.masked_fill(mask.isfinite(), 0), []

    def compute_attention(module, query, key, value, _, scaling, **__):
        outputs = []
        for head in range(4):
            steered = (module.layer_idx, head) in HEADS
            logits = query[0, head] @ key[0, head // 2].T * scaling
            weights = (logits + (mask if steered else causal)).softmax(-1)
            attention.extend([weights] * steered)
            outputs.append(weights @ value[0, head // 2])
        return torch.stack(outputs, dim=1)[None], None

    AttentionInterface.register("dense_reference", compute_attention)
    model = make_model(initializer_range=0.1)
    model.set_attn_implementation("dense_reference")
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0], torch.stack(attention).mean(0)


@pytest.fixture(scope="module")
def engine():
    return LocalModel(model=make_model(initializer_range=0.1), tokenizer=make_tokenizer()).engine


class ScriptedSteerer(PaperSteerer):
    """A random model never opens the gate, so the switches are scripted."""

    def select_subtask(self, scores):
        self.score_history = [*getattr(self, "score_history", []), scores]
        return {3: 0, 7: 1, 12: 2}.get(len(self.score_history))


@pytest.mark.parametrize("chunk", [5, 512])
def test_masks_and_scores_match_dense_equations(engine, chunk):
    engine.scheduler.config = SchedulerConfig(chunk, chunk, 1)
    steerer = create_steerer(kind=ScriptedSteerer)
    actual = compute_logits(engine, TOKENS, PROMPT, steerer)
    assert set(steerer.subtask_trace) == {None, 0, 1, 2}
    logits, attention = compute_dense_reference(steerer.subtask_trace)
    torch.testing.assert_close(actual, logits[PROMPT - 1 :], atol=1e-5, rtol=0)
    assert (actual - compute_logits(engine, TOKENS, PROMPT)).abs().max() > 1e-2
    for t, scores in enumerate(steerer.score_history, PROMPT - 1):
        for leaf, span in SPANS.items():
            expected = np.mean([attention[k : t + 1, k].sum() / max(t - k, 1) for k in span])
            assert scores[leaf] == pytest.approx(expected, abs=1e-6)


def test_zero_alpha_matches_unsteered_logits(engine):
    actual = compute_logits(engine, TOKENS, PROMPT, create_steerer(alpha=0, kind=ScriptedSteerer))
    torch.testing.assert_close(actual, compute_logits(engine, TOKENS, PROMPT), atol=1e-5, rtol=0)


def test_gate_opens_only_below_half_of_maximum_entropy():
    assert create_steerer().select_subtask({0: 0.85, 1: 0.10, 2: 0.05}) == 0  # 0.518 against 0.549
    assert create_steerer().select_subtask({0: 0.80, 1: 0.15, 2: 0.05}) is None  # 0.613


@given(st.lists(st.lists(st.sampled_from([0.0, 1e-3, 1.0]), min_size=3, max_size=3), max_size=12))
def test_parallel_advances_by_one_and_branch_never_switches(steps):
    parallel, branch = create_steerer(), create_steerer(BRANCH, {0: SPANS[0], 1: SPANS[1]})
    for scores in steps:
        if (winner := parallel.select_subtask(dict(enumerate(scores)))) is not None:
            assert winner == (0 if parallel.active_subtask is None else parallel.active_subtask + 1)
            parallel.active_subtask = winner
        if (winner := branch.select_subtask(dict(enumerate(scores[:2])))) is not None:
            assert branch.active_subtask is None
            branch.active_subtask = winner
