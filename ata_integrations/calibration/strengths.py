"""Learning a strength for each head, with no labels.

The model answers each sub-task in isolation; the strengths are then fitted so that it would give
the same answers with all sub-tasks in the prompt. The model's weights do not change.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.calibration.transcript import Transcript
from ata_integrations.engine.attention.dense import DenseContext
from ata_integrations.engine.forward import run_model
from ata_integrations.engine.model_runner import ModelRunner
from ata_integrations.steering.masks import build_dependency_matrix, build_subtask_biases
from ata_integrations.steering.steerer import FloatArray, find_runs

LEARNING_RATE = 0.35
MAX_STRENGTH = 9.0


def learn_strengths(
    loaded_model: LoadedModel, initial_strengths: FloatArray, transcripts: Iterable[Transcript]
) -> FloatArray:
    """Return [layers, heads] α after one Adam step on each transcript."""
    runner = loaded_model.runner
    strengths = torch.tensor(initial_strengths, device=runner.device, requires_grad=True)
    optimizer = torch.optim.Adam([strengths], lr=LEARNING_RATE)
    for transcript in transcripts:
        loss = _compute_loss(runner, transcript, strengths)
        [strengths.grad] = torch.autograd.grad(loss, [strengths])
        optimizer.step()
        strengths.data.clamp_(0, MAX_STRENGTH)
    return strengths.detach().cpu().numpy()


def _compute_loss(runner: ModelRunner, transcript: Transcript, strengths: Tensor) -> Tensor:
    layout = transcript.layout
    answer_spans = [
        (index, span)
        for index in layout.spans
        for span in find_runs(transcript.leaf_indices == index)
    ]
    query_spans = [*layout.disjoint_spans.items(), *answer_spans]
    biases = build_subtask_biases(layout, build_dependency_matrix(layout.structure), query_spans)
    token_ids = torch.tensor(transcript.tokens, device=runner.device)
    positions = torch.arange(len(token_ids), device=runner.device)
    output_positions = positions[len(layout.token_ids) :]
    context = DenseContext(runner.windows, biases, strengths)
    logits = run_model(runner.model, token_ids, positions, context, (output_positions - 1).tolist())
    targets = token_ids[output_positions].to(logits.device)
    return torch.nn.functional.cross_entropy(logits.float(), targets)
