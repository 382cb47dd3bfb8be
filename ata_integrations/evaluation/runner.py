"""Concurrent execution of methods on cases, storing each result as it completes."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ata_integrations.errors import ProfileError, RequestError
from ata_integrations.evaluation.cases import Case
from ata_integrations.evaluation.client import EvaluationClient, InFlightRequests
from ata_integrations.evaluation.judge import get_judge_id, has_judged_checks, judge_reply
from ata_integrations.evaluation.methods import (
    DIRECT,
    MODEL_FREE_METHODS,
    TRACKERS,
    Method,
    get_default_methods,
    parse_methods,
)
from ata_integrations.evaluation.results import Result, ResultStore
from ata_integrations.model import LocalModel
from ata_integrations.protocol.request import Message
from ata_integrations.steering.settings import Steering
from ata_integrations.utils.jsonl_store import compute_key
from ata_integrations.utils.terminal import create_progress_bar

if TYPE_CHECKING:
    from langchain_core.language_models import BaseLanguageModel

ROUND_SIZE = 16
"""Prompts per suite that one method answers before the next method starts. An interrupted run is
then mostly paired, and a batch mostly holds one method."""


class _MethodConfig(NamedTuple):
    """A method, and everything except the case that determines its reply."""

    method: Method
    steering: Steering
    model_name: str
    weights_digest: str
    digest: str


type _Job = tuple[Case, _MethodConfig]


def evaluate(
    llm: LocalModel,
    cases: Sequence[Case],
    methods: Sequence[str] | None = None,
    *,
    out: str | Path | None = None,
    redo: Sequence[str] = (),
    judge: "BaseLanguageModel | None" = None,
    in_flight: int = 32,
    progress: bool = False,
) -> list[Result]:
    """Answer each case greedily with each applicable method; by default `direct` and `auto`.

    `llm` may be a `ChatATA` or an `ATA`. Results in the file `out` are reused, except those of
    the methods in `redo`.
    """
    selected = parse_methods(get_default_methods(cases) if methods is None else methods)
    redo_labels = {method.label for method in parse_methods(redo)}
    _validate_run(cases, selected, redo_labels, has_judge=judge is not None)
    store = ResultStore(out)
    store.check_writable()
    configs = [_configure_method(llm, method) for method in selected]
    redo_keys = {
        (config.model_name, config.weights_digest, config.method.label)
        for config in configs
        if config.method.label in redo_labels
    }
    suites = {(case.suite, case.split) for case in cases}
    store.invalidate_results(
        result.key
        for result in store.results.values()
        if (result.model, result.weights, result.method) in redo_keys
        and (result.case.suite, result.case.split) in suites
    )
    runner = _Runner(llm, store, judge, in_flight, progress)
    return runner.run_jobs(_schedule_jobs(runner.complete_histories(cases), configs))


def _validate_run(
    cases: Sequence[Case], methods: list[Method], redo_labels: set[str], *, has_judge: bool
) -> None:
    if unselected := redo_labels - {method.label for method in methods}:
        raise RequestError(f"To redo {', '.join(sorted(unselected))}, also list it in --method.")
    if not has_judge and any(map(has_judged_checks, cases)):
        raise RequestError("These prompts are scored by a judge: specify one with --judge.")
    for method in methods:
        if not any(map(method.can_answer, cases)):
            raise RequestError(
                f"Method {method.label} applies to none of the prompts: it requires another suite "
                "or a ground-truth structure."
            )
    for case in cases:
        if case.reference and not any(method.can_answer(case) for method in methods):
            raise RequestError(f"None of the methods applies to suite {case.suite!r}.")


def _configure_method(llm: LocalModel, method: Method) -> _MethodConfig:
    implementation = _describe_implementation()
    if method.name in MODEL_FREE_METHODS:
        digest = compute_key([method.label, implementation])
        return _MethodConfig(method, Steering(), "built-in identifier", "", digest)
    dtype, weights_digest = _get_dtype(llm), llm.engine.loaded_model.digest
    steering = method.build_steering(llm.engine.profile if method.is_steered else None)
    if method.is_profile_required and steering.profile is None:
        raise ProfileError(
            f"Method {method.name} requires a head profile. "
            f"Create one with `ata calibrate --model {llm.model_id}`."
        )
    inputs: list[object] = [llm.model_id, weights_digest, dtype, llm.repetition_penalty]
    if method.is_steered:
        inputs += [*implementation, steering.model_dump_json()]
    model_options = [dtype]
    if llm.reasoning is not None:
        inputs.append({"reasoning": llm.reasoning})
        model_options.append("reasoning" if llm.reasoning else "no reasoning")
    model_name = f"{llm.model_id} ({', '.join(model_options)})"
    digest = compute_key([*inputs, method.label])
    return _MethodConfig(method, steering, model_name, weights_digest, digest)


def _describe_implementation() -> list[object]:
    """Return what determines identification: the version, the method and the tagger's weights."""
    from ata_integrations.structure.tagger import WEIGHTS_PATH  # Imports torch.

    checksum = zlib.crc32(WEIGHTS_PATH.read_bytes()) if WEIGHTS_PATH.exists() else None
    return [version("ata-integrations"), os.environ.get("ATA_IDENTIFY") or "auto", checksum]


def _schedule_jobs(cases: Sequence[Case], configs: list[_MethodConfig]) -> list[_Job]:
    """Order the jobs by round, then method, then index within the suite."""
    case_counts: Counter[str] = Counter()
    jobs = []
    for case in cases:
        index = case_counts[case.suite]
        case_counts[case.suite] += 1
        jobs += [
            ((index // ROUND_SIZE, method_index, index), case, config)
            for method_index, config in enumerate(configs)
            if config.method.can_answer(case)
        ]
    return [(case, config) for _, case, config in sorted(jobs, key=lambda job: job[0])]


class _Runner:
    def __init__(
        self,
        llm: LocalModel,
        store: ResultStore,
        judge: "BaseLanguageModel | None",
        max_in_flight: int,
        show_progress: bool,
    ) -> None:
        self._llm, self._store, self._judge = llm, store, judge
        self._max_in_flight, self._show_progress = max_in_flight, show_progress

    @cached_property
    def _direct_config(self) -> _MethodConfig:
        return _configure_method(self._llm, Method.from_label(DIRECT))

    def complete_histories(self, cases: Sequence[Case]) -> list[Case]:
        """Append the direct reply to each history that ends in a user turn."""
        cases = list(cases)
        indices = [index for index, case in enumerate(cases) if _has_unanswered_turn(case)]
        jobs = [(_build_previous_case(cases[index]), self._direct_config) for index in indices]
        for index, result in zip(indices, self.run_jobs(jobs), strict=True):
            history = (*cases[index].history, Message(role="assistant", content=result.answer))
            cases[index] = cases[index].model_copy(update={"history": history})
        return cases

    def run_jobs(self, jobs: list[_Job]) -> list[Result]:
        """Return the result of each job, in order."""
        in_flight = InFlightRequests()
        progress = create_progress_bar(is_enabled=self._show_progress and bool(jobs))
        with progress, ThreadPoolExecutor(self._max_in_flight) as pool:
            task_id = progress.add_task("Answering", total=len(jobs))
            try:
                futures = [pool.submit(self._run_job, *job, in_flight) for job in jobs]
                for future in as_completed(futures):
                    future.result()
                    progress.advance(task_id)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                in_flight.cancel_requests()
        return [future.result() for future in futures]

    def _run_job(self, case: Case, config: _MethodConfig, in_flight: InFlightRequests) -> Result:
        result = self._find_stored_result(case, config)
        if result is None:
            self._store.add_result(result := self._generate_result(case, config, in_flight))
        elif result.case != case:
            reset = {} if result.case.checks == case.checks else {"judge": None, "verdicts": ()}
            self._store.add_result(result := result.model_copy(update={"case": case} | reset))
        if self._judge and has_judged_checks(case):
            judge_id = get_judge_id(self._judge)
            if result.judge != judge_id:
                verdicts = judge_reply(self._judge, case, result.answer)
                result = result.model_copy(update={"judge": judge_id, "verdicts": verdicts})
                self._store.add_result(result)
        return result

    def _generate_result(
        self, case: Case, config: _MethodConfig, in_flight: InFlightRequests
    ) -> Result:
        method, direct_result = config.method, None
        if method.name == "self-correction":
            direct_result = self._find_stored_result(case, self._direct_config)
        client = EvaluationClient(self._llm, case, in_flight, direct_result)
        try:
            reply = method.generate_reply(client, config.steering)
        except RequestError as error:
            location = f"{method.label} on {case.suite!r}, prompt {case.prompt[:50]!r}"
            raise type(error)(f"{location}: {error}") from error
        return Result(
            key=_compute_result_key(case, config),
            model=config.model_name,
            weights=config.weights_digest,
            method=method.label,
            answer=reply,
            cut=client.is_truncated,
            input_tokens=client.input_tokens,
            output_tokens=client.output_tokens,
            seconds=round(client.seconds, 4),
            report=client.report,
            tracked=client.tracked,
            metrics=client.metrics,
            case=case,
        )

    def _find_stored_result(self, case: Case, config: _MethodConfig) -> Result | None:
        """A reply stored under another budget is valid if it finished within both budgets."""
        result = self._store.results.get(_compute_result_key(case, config))
        if result is None or result.case.budget == case.budget:
            return result
        return result if not result.cut and result.output_tokens < case.budget else None


def _compute_result_key(case: Case, config: _MethodConfig) -> str:
    turns = [(message.role, message.content) for message in case.messages]
    forced_reply = case.ideal if config.method.name in TRACKERS else ()
    metric_inputs = case.model_dump(mode="json", include={"tools", "reference"})
    return compute_key([config.digest, case.suite, turns, forced_reply, metric_inputs])


def _get_dtype(llm: LocalModel) -> str:
    from ata_integrations.engine import model_loader

    if model_loader.is_name_or_path(llm.model):
        device = model_loader.resolve_device(llm.device)
        return model_loader.resolve_dtype(llm.dtype, device, llm.model)
    return str(llm.model.dtype).removeprefix("torch.")


def _has_unanswered_turn(case: Case) -> bool:
    return bool(case.history) and case.history[-1].role == "user"


def _build_previous_case(case: Case) -> Case:
    *history, last_turn = case.history
    return Case(prompt=last_turn.content, history=tuple(history), checks=(), budget=case.budget)
