"""Methods that use a comparison steerer, and tracker evaluation on a forced reply."""

import re
import zlib

from ata_integrations.evaluation import steerers
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.steering import masks
from ata_integrations.steering.paper import PaperSteerer
from ata_integrations.steering.profile import HeadProfile
from ata_integrations.steering.settings import Steering
from ata_integrations.steering.steerer import Steerer, TokenLayout
from ata_integrations.structure.tree import Group, Structure, SubTask

_ABLATION_STEERERS: dict[str, type[PaperSteerer]] = {
    "no-structure": steerers.NoStructure,
    "no-mutual-mask": steerers.NoMutualMask,
    "no-dynamic-mask": steerers.NoDynamicMask,
    "no-active-control": steerers.NoActiveControl,
    "misguided": steerers.MisguidedSteering,
    "random": steerers.RandomSteering,
    "partial-structure": steerers.PartialStructure,
}


def run_ablation(
    client: EvaluationClient, name: str, steering: Steering, structure: Structure | None
) -> str:
    """Answer with the paper's method, with the component `name` changed."""
    profile = _get_profile(steering)

    def create_steerer(layout: TokenLayout) -> Steerer:
        if not layout.spans:
            return Steerer()
        strengths = masks.get_head_strengths(profile, steering, layout.structure, layout.head_shape)
        heads = masks.get_best_heads(profile, masks.get_head_count(steering, layout.structure))
        return _ABLATION_STEERERS[name](layout, strengths, heads)

    if name == "no-structure":
        structure = _build_sentence_structure(client.case.prompt)
    return client.generate_text(steerer=create_steerer, steering=steering, structure=structure)


def run_static_emphasis(client: EvaluationClient, steering: Steering) -> str:
    """Answer with static emphasis on the prompt's cue words."""
    profile, tokenizer = _get_profile(steering), client.llm.engine.tokenizer

    def create_steerer(layout: TokenLayout) -> Steerer:
        strengths = masks.get_head_strengths(profile, steering, layout.structure, layout.head_shape)
        return steerers.StaticEmphasis(layout, strengths, lambda token: tokenizer.decode([token]))

    return client.generate_text(steerer=create_steerer)


def run_sparse_attention(client: EvaluationClient) -> str:
    """Answer with sparse attention to the prompt."""
    return client.generate_text(steerer=steerers.SparseAttention)


def run_tracker(client: EvaluationClient, steering: Steering) -> str:
    """Force `Case.ideal`, and count the tokens at which the correct sub-task is active.

    Half of the cases separate the sub-task answers by a blank line, and half by a space.
    """
    engine, case = client.llm.engine, client.case
    separator = " " if zlib.crc32(case.prompt.encode()) % 2 else "\n\n"
    forced_tokens: list[int] = []
    expected_leaves: list[int] = []
    for leaf, text in case.ideal:
        if forced_tokens and separator != " ":  # A blank line belongs to the preceding sub-task.
            forced_tokens += engine.loaded_model.chat_template.encode_continuation(separator)
            expected_leaves += expected_leaves[-1:] * (len(forced_tokens) - len(expected_leaves))
        prefix = " " if forced_tokens and separator == " " else ""
        forced_tokens += engine.loaded_model.chat_template.encode_continuation(prefix + text)
        expected_leaves += [leaf] * (len(forced_tokens) - len(expected_leaves))
    request = client.build_request(steering=steering, structure=case.structure, max_tokens=None)
    used_steerers: list[Steerer] = []

    def record_steerer(steerer: Steerer, _: TokenLayout) -> Steerer:
        used_steerers.append(steerer)
        return steerer

    stream = engine.submit(request, wrap_steerer=record_steerer, forced=forced_tokens)
    answer = client.wait_for_answer(stream)
    trace = [leaf for steerer in used_steerers for leaf in steerer.subtask_trace]
    client.tracked = (
        sum(a == b for a, b in zip(trace, expected_leaves, strict=False)),
        len(expected_leaves),
    )
    return answer.text


def _get_profile(steering: Steering) -> HeadProfile:
    assert steering.profile, "the runner rejects these methods without a head profile"
    return steering.profile


def _build_sentence_structure(text: str) -> Structure:
    matches = re.finditer(r"[^\W\d](?:[^\n.?!。]|[.?!](?=\S))*[.?!。]?", text)
    leaves = tuple(
        SubTask.from_range(text, *match.span()) for match in matches if len(match[0]) > 3
    )
    if len(leaves) < 2:
        return Structure(text=text)
    return Structure(text=text, root=Group(kind="parallel", children=leaves))
