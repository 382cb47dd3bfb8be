"""An annotated conversation as the network's input and training targets."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.network import Tag, TokenSpan
from ata_integrations.structure.segmenter import split_sentences
from ata_integrations.structure.tags import RELATIONS, Role, Tags
from ata_integrations.structure.tokens import Tokenizer, Tokens, encode_conversation
from ata_integrations.utils.ranges import Range


@dataclass(frozen=True)
class Example:
    """A target of NaN is unknown, and adds no loss."""

    tokens: Tokens
    spans: list[TokenSpan]
    tag_targets: Tensor
    split_targets: Tensor
    conversation_targets: Tensor
    link_targets: Tensor
    flag_targets: Tensor

    @classmethod
    def from_annotation(cls, annotation: Annotation, tokenizer: Tokenizer) -> Self | None:
        """Return ``None`` if a tagged span lies in text that the tagger does not read."""
        history, text, tags = annotation.history, annotation.text, annotation.tags
        tokens = encode_conversation(history, text, split_sentences(text), tokenizer)
        targets, spans = torch.full((len(tokens.ids),), Tag.CONTEXT), []
        for turn_index, ranges in enumerate(annotation.constraint_ranges):
            for constraint in ranges:
                if not (indices := _find_tokens(tokens, turn_index, constraint)):
                    return None
                targets[indices] = Tag.CONSTRAINT
        for span in tags.spans:
            if not (indices := _find_tokens(tokens, len(history), span[:2])):
                return None
            targets[indices] = 2 * span.role + 1
            targets[indices[0]] = 2 * span.role
            spans.append((indices[0], indices[-1] + 1, span.role))
        splits = torch.zeros(len(targets))
        for (_, end, role), (start, _, next_role) in pairwise(spans):
            splits[start] = role is next_role is Role.SUBTASK and tokens.is_one_sentence(
                end - 1, start
            )
        conversation = torch.tensor([tags.structure_probability, tags.constraint_probability])
        flags = torch.tensor(
            [(span.fallback_probability, span.open_probability) for span in tags.spans]
        )
        return cls(
            tokens, spans, targets, splits, conversation.float(), _build_link_targets(tags), flags
        )


def _find_tokens(tokens: Tokens, turn_index: int, characters: Range) -> list[int]:
    return [
        index
        for index, (start, end) in enumerate(tokens.ranges)
        if tokens.turn_indices[index] == turn_index
        and start < end
        and characters[0] < end <= characters[1]
    ]


def _build_link_targets(tags: Tags) -> Tensor:
    """Return [source, target, RELATIONS]. A link that holds only indirectly is unknown."""
    count = len(tags.spans)
    targets = torch.zeros(count, count, len(RELATIONS))
    for relation, source, target in tags.links:
        targets[source, target, RELATIONS.index(relation)] = 1
    needs, refers, arm, alt = targets.unbind(-1)
    direct = (needs + needs.T + refers + refers.T).clamp(max=1)
    needs[(_compute_closure(needs + arm + alt) > 0) & (needs == 0)] = torch.nan
    is_connected = _compute_closure(direct + arm + arm.T + alt + alt.T) > 0
    refers.copy_(direct.masked_fill(is_connected & (direct == 0), torch.nan))
    refers[torch.ones(count, count, dtype=torch.bool).triu()] = torch.nan
    is_subtask = torch.tensor([span.role is Role.SUBTASK for span in tags.spans], dtype=torch.bool)
    needs[:, ~is_subtask] = arm[:, is_subtask] = alt[:, is_subtask] = alt[is_subtask] = torch.nan
    targets[range(count), range(count)] = torch.nan
    return targets


def _compute_closure(adjacency: Tensor) -> Tensor:
    for _ in range(len(adjacency).bit_length()):
        adjacency = (adjacency + adjacency @ adjacency).clamp(max=1)
    return adjacency
