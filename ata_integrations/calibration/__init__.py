"""Create a head profile: rank the heads, optionally learn their strengths, and run a self-check."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import track

from ata_integrations.backends.local_engine import Engine
from ata_integrations.calibration.ranking import rank_heads
from ata_integrations.calibration.samples import Sample, generate_samples
from ata_integrations.calibration.strengths import learn_strengths
from ata_integrations.calibration.transcript import Transcript
from ata_integrations.protocol.outputs import Answer
from ata_integrations.protocol.request import Request
from ata_integrations.steering.masks import get_head_strengths
from ata_integrations.steering.profile import HeadProfile, SelfCheck
from ata_integrations.steering.settings import Steering

DEFAULT_PROMPT_COUNT = 24
STORED_HEAD_COUNT = 128
MAX_TOKENS_PER_SUBTASK = 60
STRENGTH_EPOCH_COUNT = 2
Z_ONE_SIDED_95 = 1.645


def calibrate_model(
    engine: Engine, *, learn: bool = False, prompt_count: int = DEFAULT_PROMPT_COUNT
) -> HeadProfile:
    """Fit a profile on ``prompt_count`` prompts, and check it on as many held-out prompts."""
    signature = engine.loaded_model.weight_signature
    samples = generate_samples(prompt_count, seed=1)
    profile = HeadProfile(
        model=engine.loaded_model.name,
        fingerprint=signature.fingerprint,
        magnitudes=signature.magnitudes,
        heads=tuple(rank_heads(engine, _track_progress(samples, "Ranking heads"))),
    )
    if learn:
        profile = _add_learned_strengths(engine, profile, samples)
    stored_heads = tuple(
        head for rank, head in enumerate(profile.heads) if rank < STORED_HEAD_COUNT or head.strength
    )
    profile = profile.model_copy(update={"heads": stored_heads})
    check = _run_self_check(engine, profile, generate_samples(prompt_count, seed=2))
    return profile.model_copy(update={"check": check})


def _add_learned_strengths(
    engine: Engine, profile: HeadProfile, samples: list[Sample]
) -> HeadProfile:
    loaded_model, transcripts = engine.loaded_model, []
    isolated_answers = _generate_answers(
        engine, samples, Steering(mode="concurrent"), "Answering isolated sub-tasks"
    )
    for sample, answer in zip(samples, isolated_answers, strict=True):
        texts = sample.add_labels([leaf["answer"] or "" for leaf in answer.report["subtasks"]])
        if answer.text:
            transcripts.append(Transcript.from_answers(loaded_model, sample.structure, texts))
    initial = get_head_strengths(profile, Steering(), samples[0].structure, loaded_model.head_shape)
    training_steps = _track_progress(transcripts * STRENGTH_EPOCH_COUNT, "Learning strengths")
    strengths = learn_strengths(loaded_model, initial, training_steps)
    heads = tuple(
        head.model_copy(update={"strength": round(float(strengths[head.layer, head.head]), 2)})
        for head in profile.heads
    )
    return profile.model_copy(update={"heads": heads})


def _run_self_check(engine: Engine, profile: HeadProfile, samples: list[Sample]) -> SelfCheck:
    """Compare accuracy with and without head steering by a one-sided McNemar test."""

    def score_subtasks(description: str, **overrides: Any) -> list[bool]:
        steering = Steering(mode="sequential", profile=profile, **overrides)
        answers = _generate_answers(engine, samples, steering, description)
        return [
            item.is_answered_by(answer.text)
            for sample, answer in zip(samples, answers, strict=True)
            for item in sample.items
        ]

    baseline = score_subtasks("Checking without heads", alpha=0)
    steered = score_subtasks("Checking with heads")
    discordant_count = sum(a != b for a, b in zip(baseline, steered, strict=True))
    return SelfCheck(
        subtasks=len(baseline),
        right_without_heads=sum(baseline),
        right_with_heads=sum(steered),
        helps=sum(steered) - sum(baseline) > Z_ONE_SIDED_95 * math.sqrt(discordant_count),
    )


def _generate_answers(
    engine: Engine, samples: list[Sample], steering: Steering, description: str
) -> list[Answer]:
    requests = (
        Request.build(
            reasoning=False,
            messages=[{"role": "user", "content": sample.structure.text}],
            structure=sample.structure,
            steering=steering,
            temperature=0,
            max_tokens=MAX_TOKENS_PER_SUBTASK * len(sample.items),
        )
        for sample in samples
    )
    streams = [engine.submit(request) for request in requests]
    return [stream.result() for stream in _track_progress(streams, description)]


def _track_progress[T](items: Sequence[T], description: str) -> Iterable[T]:
    return track(items, description, console=Console(stderr=True), transient=True)
