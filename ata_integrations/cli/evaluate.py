"""`ata eval`: compare answering methods on scored prompts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from ata_integrations.cli.options import (
    DeviceOption,
    DTypeOption,
    JsonOption,
    ModelOption,
    ReasoningOption,
)
from ata_integrations.errors import DataError, RequestError
from ata_integrations.model import DEFAULT_MODEL, LocalModel
from ata_integrations.utils.terminal import escape_control_characters

_SUITE_HELP = (
    "Comma-separated suites, or JSON Lines or CSV files. Built in: maths, questions, chain, "
    "branch, chain-branch, chain-parallel, branch-parallel, formats, unanswerable, conversations, "
    "agent-branches. "
    "With --data: svamp, gsm8k, svamp-rest, gsm8k-rest, layouts, dependent-steps, conditionals, "
    "xquad, xquad-branch, multi-request, single-tasks, wrapped, ifeval, mt-bench, xquad-retrieval, "
    "bfcl, bfcl-single, tool-steps, no-tool, workbench, identify-held-out, identify-people, "
    "identify-singles, identify-composed, identify-wrapped. 'svamp:4' sets the number of "
    "sub-tasks, and 'branch@190' the number of prompts."
)
_METHOD_HELP = (
    "Comma-separated methods: direct, auto, sequential, concurrent, paper, plan (what auto would "
    "do, without generating), or the groups baselines, ablations, trackers, pipelines, "
    "identifiers. Options follow colons: "
    "'paper:alpha=2.3:heads=50', 'auto:structure=true', 'auto:profile=none', 'auto:tag=WORD'. "
    "Default: direct,auto, or identifiers for an identify suite."
)


def evaluate_model(
    suite: Annotated[str, Option(help=_SUITE_HELP)] = "maths,chain,branch",
    method: Annotated[str | None, Option(help=_METHOD_HELP)] = None,
    prompts: Annotated[
        int | None,
        Option(min=1, help="Prompts per suite. Default: 20, or all of a file or identify suite."),
    ] = None,
    split: Annotated[Literal["tune", "test"], Option(help="The split of each suite.")] = "test",
    data: Annotated[Path | None, Option(help="The directory of the public datasets.")] = None,
    out: Annotated[Path, Option(help="The results file; a rerun reuses its rows.")] = Path(
        "ata-eval.jsonl"
    ),
    redo: Annotated[str, Option(help="Methods to run again on these suites.")] = "",
    show: Annotated[
        Path | None, Option(help="Summarise this results file without loading a model.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the prompts and expected answers, and exit.")
    ] = False,
    by: Annotated[
        Literal["size", "wording", "labels", "found"] | None,
        Option(help="Split each suite's rows by this property."),
    ] = None,
    baseline: Annotated[str, Option(help="The method that gains are relative to.")] = "direct",
    plain: Annotated[
        int | None, Option(min=0, help="Maximum prompts per suite with no identified structure.")
    ] = None,
    budget: Annotated[float, Option(min=0.01, max=100, help="Token limit multiplier.")] = 1.0,
    judge: Annotated[
        str | None, Option(help="For ComplexBench: LangChain's 'provider:model', or 'ata:MODEL'.")
    ] = None,
    in_flight: Annotated[int, Option(min=1, max=1024, help="Maximum concurrent prompts.")] = 32,
    plot: Annotated[Path | None, Option(help="Also plot the gains: .png, .svg or .pdf.")] = None,
    as_markdown: Annotated[bool, Option("--markdown", help="Print Markdown tables.")] = False,
    as_json: JsonOption = False,
    reasoning: ReasoningOption = None,
    model: ModelOption = DEFAULT_MODEL,
    dtype: DTypeOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Score answering methods on multi-part prompts, and compare them with direct prompting."""
    from ata_integrations import evaluation
    from ata_integrations.evaluation import selection, tables
    from ata_integrations.evaluation.judge import load_judge
    from ata_integrations.evaluation.plot import validate_plot_path

    if plot:
        validate_plot_path(plot)
    if show:
        results = evaluation.load_results(show)
    else:
        suites = _split_names(suite, "--suite")
        cases = evaluation.load_cases(suites, prompts, split=split, data=data)
        if plain is not None:
            cases = selection.limit_unstructured_cases(cases, plain)
        cases = [c.model_copy(update={"budget": max(round(c.budget * budget), 1)}) for c in cases]
        if dry_run:
            for case in cases:
                fields = {"prompt", "checks", "history", "reference"}
                line = case.model_dump_json(include=fields, exclude_defaults=True)
                typer.echo(escape_control_characters(line))
            return
        results = evaluation.evaluate(
            LocalModel(model=model, reasoning=reasoning, dtype=dtype, device=device),
            cases,
            None if method is None else _split_names(method, "--method"),
            out=out,
            redo=_split_names(redo, "--redo") if redo else (),
            judge=load_judge(judge) if judge else None,
            in_flight=in_flight,
            progress=True,
        )
        typer.echo(f"The results are in {tables.escape_name(str(out))}.", err=True)
    if not (rows := evaluation.summarise(results, by, baseline=baseline)):
        raise DataError(f"{show or out} contains no results.")
    if baseline != "direct" and all(row.method != baseline for row in rows):
        raise RequestError(f"--baseline {baseline!r} has no results; add it to --method.")
    if as_json:
        typer.echo(json.dumps([asdict(row) for row in rows]))
    elif as_markdown:
        typer.echo(tables.markdown(rows))
    else:
        tables.print_tables(rows)
    if plot:
        evaluation.save_plot(rows, plot)


def _split_names(text: str, option: str) -> list[str]:
    if names := [name.strip() for name in text.split(",") if name.strip()]:
        return names
    raise RequestError(f"{option} requires at least one name; got {text!r}.")
