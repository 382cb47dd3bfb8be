import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ata_integrations.display.attention import Recorder, trace_attention
from ata_integrations.errors import RequestError
from ata_integrations.steering.steerer import SpanBias, Steerer
from tests.display.examples import build_nested_structure, build_parallel_structure

STRUCTURE = build_parallel_structure("Who wrote Faust?", "Where is Lima?")
GREEDY = {"temperature": 0, "max_tokens": 20}


@pytest.mark.parametrize("structure", [STRUCTURE, build_nested_structure()])
@pytest.mark.parametrize("mode", ["sequential", "paper"])
def test_tracing_does_not_change_answer(tiny, structure, mode):
    trace = trace_attention(tiny, structure.text, mode, structure=structure, **GREEDY)
    untraced = tiny.submit(structure.text, steering=mode, structure=structure, **GREEDY).result()
    assert trace.answer == untraced
    assert trace.before.shape == trace.after.shape == (19, len(structure.leaves()))
    assert (trace.before > 0).all()
    assert (trace.before.sum(1) < 1).all()


class SecondLeafMaskSteerer(Steerer):
    """Masks leaf 1 in the last layer only, so that no later attention scores change."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.first_steered_position = layout, len(layout.token_ids)
        self.strengths = np.zeros(layout.head_shape, np.float32)
        self.strengths[-1] = 3

    def get_span_biases(self, queries):
        return [SpanBias(self.layout.output_positions, self.layout.spans[1], head_scale=1.0)]


def test_recorded_shares_match_full_attention_matrices(tiny, tiny_model_directory):
    heads, answer, recorders = ((0, 1), (1, 0), (1, 3)), "Goethe. Peru.", []

    def create_recorder(layout):
        recorders.append(Recorder(SecondLeafMaskSteerer(layout), layout, heads))
        return recorders[0]

    request = tiny.build_request(STRUCTURE.text, structure=STRUCTURE)
    tiny.engine.submit(request, steerer=create_recorder, forced=answer).result()
    before, after, _ = recorders[0].get_trace_fields()

    layout = recorders[0].layout
    tokens = layout.token_ids + tiny.engine.tokenizer.encode(answer, add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(tiny_model_directory, attn_implementation="eager")
    layers = model(torch.tensor([tokens]), output_attentions=True).attentions
    unmasked = torch.stack([layers[layer][0, head] for layer, head in heads]).detach().numpy()
    unmasked = unmasked[:, len(layout.token_ids) :]
    masked = unmasked.copy()
    masked[1:, :, layout.spans[1]] *= np.exp(-3)
    masked /= masked.sum(-1, keepdims=True)
    for actual, dense in [(before, unmasked), (after, masked)]:
        shares = [dense[..., span].sum(-1).mean(0) for span in layout.spans.values()]
        np.testing.assert_allclose(actual, np.stack(shares, 1), atol=1e-5)


def test_untraceable_request_is_rejected(tiny):
    with pytest.raises(RequestError, match="no sub-tasks"):
        trace_attention(tiny, "Hello.")
    with pytest.raises(RequestError, match="sequential"):
        trace_attention(tiny, STRUCTURE.text, "concurrent")
