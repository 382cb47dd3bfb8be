"""Fine-tuning the tagger, and calibrating its probabilities."""

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from ata_integrations.structure.network import Tag, TaggerNetwork
from ata_integrations.training.targets import Example

BATCH_TOKEN_COUNT = 640
ENCODER_LEARNING_RATE, HEAD_LEARNING_RATE = 2e-4, 1.5e-3
BOUNDARY_WEIGHT = 3.0
"""The weight of the first token of a span, and of the token after its last."""
_SORT_WINDOW = 512


def fit_network(network: TaggerNetwork, examples: list[Example], seed: int = 0) -> None:
    """Train on one shuffled pass over ``examples``."""
    batches = list(_build_batches(examples, Random(seed)))
    trained = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
    groups = [
        {
            "params": [p for name, p in trained if name.startswith("layers.") == is_encoder],
            "lr": rate,
        }
        for is_encoder, rate in ((True, ENCODER_LEARNING_RATE), (False, HEAD_LEARNING_RATE))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 60, 1.0, 1.5 * (1 - step / len(batches)))
    )
    network.train()
    mean_loss = None
    for batch in (progress := tqdm(batches, "Training", mininterval=30)):
        loss = compute_loss(network, batch)
        loss.backward()
        nn.utils.clip_grad_norm_([parameter for _, parameter in trained], 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        mean_loss = 0.98 * (mean_loss or loss.item()) + 0.02 * loss.item()
        progress.set_postfix(loss=mean_loss, refresh=False)
    network.eval()


def compute_loss(network: TaggerNetwork, batch: list[Example]) -> Tensor:
    """Return the sum of all heads' losses over ``batch``, scaled to a typical batch size."""
    losses = []
    for example, output in zip(batch, network([e.tokens for e in batch]), strict=True):
        tags = example.tag_targets
        is_continued = (tags == tags.roll(1)) | (tags % 2 == 1) & (tags < Tag.CONSTRAINT)
        weights = torch.where(is_continued, 1.0, BOUNDARY_WEIGHT)
        token_losses = functional.cross_entropy(output.tag_logits, tags, reduction="none")
        losses.append((token_losses * weights).sum() / len(tags) ** 0.5 / 3)
        losses.append(_compute_binary_loss(output.split_logits, example.split_targets) / 2)
        losses.append(
            2 * _compute_binary_loss(output.conversation_logits, example.conversation_targets)
        )
        if len(example.spans) > 1:
            spans = network.classify_spans(example.tokens, output.states, example.spans)
            link_loss = _compute_binary_loss(spans.link_logits, example.link_targets)
            flag_loss = _compute_binary_loss(spans.flag_logits, example.flag_targets)
            losses.append((3 * link_loss + flag_loss) / len(example.spans))
    return torch.stack(losses).sum() / 12


@torch.no_grad()
def calibrate_network(network: TaggerNetwork, examples: list[Example]) -> None:
    """Scale each binary head by the temperature that fits the unseen ``examples`` best."""
    pairs: dict[nn.Sequential, list[tuple[Tensor, Tensor]]] = {}
    for example in examples:
        [output] = network([example.tokens])
        heads = {network.conversation: (output.conversation_logits, example.conversation_targets)}
        if len(example.spans) > 1:
            spans = network.classify_spans(example.tokens, output.states, example.spans)
            heads[network.link] = spans.link_logits, example.link_targets
            heads[network.flag] = spans.flag_logits, example.flag_targets
        for head, (logits, targets) in heads.items():
            pairs.setdefault(head, []).append((logits.flatten(), targets.flatten()))
    for head, head_pairs in pairs.items():
        logits, targets = (torch.cat(tensors) for tensors in zip(*head_pairs, strict=True))
        scales = torch.linspace(0.3, 1.5, 25).tolist()
        scale = min(scales, key=lambda scale: float(_compute_binary_loss(logits * scale, targets)))
        for parameter in head[-1].parameters():
            parameter.mul_(scale)


def _compute_binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    is_known = ~targets.isnan()
    return functional.binary_cross_entropy_with_logits(
        logits[is_known], targets[is_known], reduction="sum"
    )


def _build_batches(examples: list[Example], random: Random) -> Iterator[list[Example]]:
    """Group examples of similar length, so that little is padding."""
    shuffled = random.sample(examples, len(examples))
    for start in range(0, len(shuffled), _SORT_WINDOW):
        batches: list[list[Example]] = [[]]
        for example in sorted(
            shuffled[start : start + _SORT_WINDOW], key=lambda e: len(e.tokens.ids)
        ):
            if (
                batches[-1]
                and (len(batches[-1]) + 0.5) * len(example.tokens.ids) > BATCH_TOKEN_COUNT
            ):
                batches.append([])
            batches[-1].append(example)
        yield from random.sample(batches, len(batches))
