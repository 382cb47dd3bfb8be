"""`ata bench`: time ATA and its peers."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ata_integrations.cli.options import DeviceOption, DTypeOption, JsonOption
from ata_integrations.errors import DataError, GenerationError, RequestError
from ata_integrations.model import DEFAULT_MODEL

if TYPE_CHECKING:
    from ata_integrations.benchmark.results import Timing

ROWS_HELP = (
    "Comma-separated: start, first, prefill, four, eight, plain, schema, steering, context-100, "
    "context-2k, context-16k, context-60k, mixed, serving, sampled, many, many-long, agent, long."
)
CONTESTANTS_HELP = (
    "Comma-separated: ChatATA, ATA, cli, ChatHuggingFace, HuggingFaceLLM, generate, "
    "generate-compiled, generate_batch, generate_batch-graphs, llama.cpp, url; in 'steering', "
    "sequential, paper, off; in 'serving', serve; in 'start', identifier, construction. "
    "By default all that can run, the compiled and generate_batch peers only on CUDA."
)
_MODEL_HELP = "A hub id, a directory, or random-8b: that shape with random weights, no download."
_URL_HELP = "Also time this OpenAI-compatible server, such as http://127.0.0.1:8000/v1."


def benchmark_model(
    rows: Annotated[str, Option(help=ROWS_HELP)] = "four,plain",
    contestants: Annotated[str, Option(help=CONTESTANTS_HELP)] = "",
    repeats: Annotated[int, Option(min=1, max=100, help="Tasks per row.")] = 3,
    max_tokens: Annotated[int | None, Option(min=1, help="Overrides the rows' limits.")] = None,
    data: Annotated[
        Path | None, Option(help="The directory of svamp.jsonl. By default problems are generated.")
    ] = None,
    gguf: Annotated[Path | None, Option(help="The same model at 16 bits, for llama.cpp.")] = None,
    llama_server: Annotated[str, Option(help="llama.cpp's server executable.")] = "llama-server",
    url: Annotated[str, Option(help=_URL_HELP)] = "",
    url_model: Annotated[str, Option(help="The model's name there. By default --model.")] = "",
    url_key: Annotated[str, Option(envvar="ATA_BENCH_URL_KEY", help="Its API key.")] = "",
    out: Annotated[Path, Option(help="Stores timings; a rerun reuses them.")] = Path(
        "ata-bench.jsonl"
    ),
    show: Annotated[
        Path | None, Option(help="Only summarize this file of timings; load no model.")
    ] = None,
    as_json: JsonOption = False,
    model: Annotated[str, Option(help=_MODEL_HELP)] = DEFAULT_MODEL,
    dtype: DTypeOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Time ATA and its peers on the same weights and prompts, and print a Markdown table."""
    from ata_integrations.benchmark.results import open_timing_store
    from ata_integrations.benchmark.summary import summarize_timings
    from ata_integrations.benchmark.table import format_markdown

    if url_model and not url:
        raise RequestError("--url-model needs --url.")
    if show:
        if not show.exists():
            raise DataError(f"Cannot read {show}: the file does not exist.")
        timings = open_timing_store(show).read_rows()
    else:
        from ata_integrations.benchmark.llama_cpp import LlamaCpp
        from ata_integrations.benchmark.openai_server import OpenAIServer
        from ata_integrations.benchmark.runner import run_benchmark

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the workers.
        timings = run_benchmark(
            model,
            out,
            rows=rows.replace(",", " ").split(),
            contestants=contestants.replace(",", " ").split() or None,
            repeats=repeats,
            max_tokens=max_tokens,
            data_directory=data,
            llama_cpp=LlamaCpp(gguf, llama_server) if gguf else None,
            server=OpenAIServer(url, url_model or model, url_key.strip()) if url else None,
            dtype=dtype,
            device=device,
            on_timing=_print_progress,
        )
    if not (summary_rows := summarize_timings(timings)):
        raise DataError(f"{show} holds no timings.")
    json_rows = [asdict(row) for row in summary_rows]
    typer.echo(json.dumps(json_rows) if as_json else format_markdown(summary_rows))
    if not show and all(timing.error for timing in timings):
        raise GenerationError(f"Every call failed. The first error: {timings[0].error}")


def _print_progress(timing: "Timing") -> None:
    outcome = "failed" if timing.error else f"{timing.tokens} tokens in {timing.seconds:.2f} s"
    typer.echo(f"{timing.row}, {timing.contestant}: {outcome}", err=True)
