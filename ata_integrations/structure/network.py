"""The tagger's network: the encoder's lower layers, a BiLSTM, and the classification heads."""

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ata_integrations.structure.tags import RELATIONS, Role
from ata_integrations.structure.tokens import Feature, Tokens

LAYER_COUNT, FROZEN_LAYER_COUNT = 8, 2
"""How many of the encoder's twelve layers are used, and how many of those are not trained."""
WINDOW_LENGTH = 510
_ATTENTION_HEAD_COUNT = 12
_STATE_SIZE, _SPAN_SIZE, _GATE_COUNT, _MAX_DISTANCE = 256, 128, 4, 3
_LAYER_NAMES = {
    "self_attn.out_proj.": ["attention.output.dense."],
    "self_attn.in_proj_": [f"attention.self.{name}." for name in ("query", "key", "value")],
    "linear1.": ["intermediate.dense."],
    "linear2.": ["output.dense."],
    "norm1.": ["attention.output.LayerNorm."],
    "norm2.": ["output.LayerNorm."],
}

type TokenSpan = tuple[int, int, Role]


class Tag(IntEnum):
    """A token's class. A span with role ``r`` starts with ``2r`` and continues with ``2r + 1``."""

    SUBTASK_START = 0
    SUBTASK = 1
    CONDITION_START = 2
    CONDITION = 3
    ELSE_START = 4
    ELSE = 5
    CONSTRAINT = 6
    CONTEXT = 7


class TokenOutput(NamedTuple):
    """The output for one conversation."""

    states: Tensor
    """[tokens, state]"""
    tag_logits: Tensor
    """[tokens, Tag]"""
    split_logits: Tensor
    """[tokens] that a token starts a sub-task after another one in the same sentence."""
    conversation_logits: Tensor
    """[2] that it has a structure, and that its combined reply is constrained."""


class SpanOutput(NamedTuple):
    """The output for the spans of one conversation."""

    link_logits: Tensor
    """[source, target, RELATIONS]"""
    flag_logits: Tensor
    """[spans, 2] that a span is a fallback arm, and that it is an open condition."""


class TaggerNetwork(nn.Module):
    """Built from the ``weights`` of a BERT model, with untrained heads."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights
        size = self._word_embeddings.shape[1]
        self.layers = nn.ModuleList(map(self._load_layer, range(LAYER_COUNT)))
        self.layers[:FROZEN_LAYER_COUNT].requires_grad_(False)
        self.layout = nn.Linear(len(Feature), size, bias=False)
        self.lstms = nn.ModuleList(nn.LSTM(size, _STATE_SIZE // 2, batch_first=True) for _ in "fb")
        self.state = nn.Sequential(
            nn.Linear(size + _STATE_SIZE + len(Feature), _STATE_SIZE), nn.GELU()
        )
        self.tag = nn.Linear(_STATE_SIZE, len(Tag))
        self.split = _build_head(_STATE_SIZE, 1)
        self.conversation = _build_head(2 * _STATE_SIZE, 2)
        self.span = nn.Linear(2 * _STATE_SIZE + len(Role), _SPAN_SIZE)
        self.flag = _build_head(_SPAN_SIZE, 2)
        self.gate = nn.Linear(_STATE_SIZE, _GATE_COUNT)
        self.link = _build_head(
            3 * _SPAN_SIZE + 4 * _GATE_COUNT + 2 * _MAX_DISTANCE + 2, len(RELATIONS)
        )
        nn.init.zeros_(self.layout.weight)
        nn.init.constant_(self.split[-1].get_parameter("bias"), -4)

    def forward(self, batch: list[Tokens]) -> list[TokenOutput]:
        """Encode in windows of up to ``WINDOW_LENGTH`` tokens, which the LSTMs connect."""
        ids = pad_sequence([torch.tensor(tokens.ids) for tokens in batch], batch_first=True)
        bits = pad_sequence([torch.tensor(tokens.features) for tokens in batch], batch_first=True)
        features = (bits[..., None] >> torch.arange(len(Feature)) & 1).float()
        window_count = -(-ids.shape[1] // WINDOW_LENGTH)
        windows = zip(ids.chunk(window_count, 1), features.chunk(window_count, 1), strict=True)
        encoded = torch.cat([self._encode_window(*window) for window in windows], 1)
        lengths, positions = (bits > 0).sum(1, keepdim=True), torch.arange(ids.shape[1])
        # Reverses each row within its own length, so that padding never precedes a token.
        reverse = torch.arange(len(batch))[:, None], (lengths - 1 - positions) % len(positions)
        forward, backward = self.lstms[0](encoded)[0], self.lstms[1](encoded[reverse])[0][reverse]
        states = self.state(torch.cat([encoded, forward, backward, features], -1))
        states = functional.dropout(states, 0.1, self.training)
        rows = [row[: len(tokens.ids)] for row, tokens in zip(states, batch, strict=True)]
        pooled = [
            torch.cat([row.amax(0), row[tokens.message_start :].mean(0)])
            for row, tokens in zip(rows, batch, strict=True)
        ]
        logits = self.conversation(torch.stack(pooled))
        return [
            TokenOutput(row, self.tag(row), self.split(row)[:, 0], own)
            for row, own in zip(rows, logits, strict=True)
        ]

    def classify_spans(self, tokens: Tokens, states: Tensor, spans: list[TokenSpan]) -> SpanOutput:
        """Predict the links between ``spans``, which are disjoint and in order."""
        starts, ends, roles = torch.tensor(spans).T
        means = torch.stack([states[start:end].mean(0) for start, end, _ in spans])
        vectors = self.span(
            torch.cat([means, states[starts], functional.one_hot(roles, len(Role))], 1)
        )
        source, target = torch.broadcast_tensors(vectors[:, None], vectors[None])
        indices = torch.arange(len(spans))
        distances = (indices[:, None] - indices).clamp(-_MAX_DISTANCE, _MAX_DISTANCE)
        sentence_indices = (torch.tensor(tokens.features) & Feature.SENTENCE_START > 0).cumsum(0)
        pair_features = [
            source,
            target,
            source * target,
            self._compute_overlap(tokens, states, spans),
            functional.one_hot(distances + _MAX_DISTANCE, 2 * _MAX_DISTANCE + 1),
            (sentence_indices[starts, None] == sentence_indices[ends - 1])[..., None],
        ]
        return SpanOutput(self.link(torch.cat(pair_features, -1)), self.flag(vectors))

    def save_delta(self, path: Path) -> None:
        """Save the heads in float16, and the change to each trained layer in int8."""
        base, tensors = TaggerNetwork(self._weights).state_dict(), {}
        for name, parameter in self.named_parameters():
            if not name.startswith("layers."):
                tensors[name] = parameter.half()
            elif parameter.requires_grad:
                delta = parameter - base[name]
                scale = tensors[f"{name}.scale"] = delta.abs().amax(-1, True).clamp(min=1e-9) / 127
                tensors[name] = (delta / scale).round().to(torch.int8)
        save_file(tensors, path)

    def load_delta(self, path: Path) -> None:
        """Apply a file written by `save_delta` to a new network."""
        tensors, state = load_file(path), self.state_dict()
        for name, parameter in self.named_parameters():
            if not name.startswith("layers."):
                state[name].copy_(tensors[name])
            elif parameter.requires_grad:
                state[name].add_(tensors[name] * tensors[f"{name}.scale"])

    @property
    def _word_embeddings(self) -> Tensor:
        return self._weights["embeddings.word_embeddings.weight"]

    def _load_layer(self, index: int) -> nn.Module:
        prefix = f"encoder.layer.{index}."
        hidden_size, size = self._weights[f"{prefix}intermediate.dense.weight"].shape
        layer = nn.TransformerEncoderLayer(
            size, _ATTENTION_HEAD_COUNT, hidden_size, 0.0, "gelu", 1e-12, True, device="meta"
        )
        state = {
            name + suffix: torch.cat(
                [self._weights[prefix + source + suffix] for source in sources]
            )
            for name, sources in _LAYER_NAMES.items()
            for suffix in ("weight", "bias")
        }
        layer.load_state_dict(state, assign=True)
        return layer

    def _encode_window(self, ids: Tensor, features: Tensor) -> Tensor:
        """Map ids [batch, tokens] to [batch, tokens, size]. Padding has no features."""
        is_padding = functional.pad(features.sum(-1) == 0, (1, 0))
        ids = functional.pad(ids, (1, 0))  # The start token has id 0.
        states = (
            self._word_embeddings[ids] + self._weights["embeddings.token_type_embeddings.weight"][0]
        )
        states += self._weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
        weight, bias = (self._weights[f"embeddings.LayerNorm.{n}"] for n in ("weight", "bias"))
        states = functional.layer_norm(states, states.shape[-1:], weight, bias, 1e-12)
        for index, layer in enumerate(self.layers):
            if index == FROZEN_LAYER_COUNT:
                states = states + functional.pad(self.layout(features), (0, 0, 1, 0))
            states = layer(states, src_key_padding_mask=is_padding if is_padding.any() else None)
        return states[:, 1:]

    def _compute_overlap(self, tokens: Tokens, states: Tensor, spans: list[TokenSpan]) -> Tensor:
        """Return [source, target, features] how much of a span's wording recurs in another's.

        Each span includes the facts that precede it in its own line or list item.
        """
        scopes = []
        for limit, (start, end, _) in zip([0, *(span[1] for span in spans)], spans, strict=False):
            opener = Feature.ITEM_START | (0 if limit else Feature.LINE_START)
            while start > limit and not tokens.features[start] & opener:
                start -= 1
            scopes.append(slice(start, end))
        words = functional.normalize(self._word_embeddings[torch.tensor(tokens.ids)], dim=-1)
        similarity = torch.stack([(words @ words[scope].T).amax(1) for scope in scopes], 1)
        matches = torch.stack([(similarity - 0.3).relu(), (similarity > 0.999).float()], -1)
        gated = (matches[..., None] * self.gate(states).sigmoid()[:, None, None]).flatten(2)
        sums = torch.stack([gated[scope].sum(0) for scope in scopes])
        lengths = torch.tensor([scope.stop - scope.start for scope in scopes])
        return torch.cat([2 * sums.log1p(), 8 * sums / lengths[:, None, None]], -1)


def _build_head(input_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, 128), nn.GELU(), nn.Linear(128, output_size))
