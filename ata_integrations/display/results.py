"""Result objects that render as HTML in a notebook and as highlighted text elsewhere."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from ata_integrations.display import html, terminal
from ata_integrations.display.sources import create_source
from ata_integrations.errors import RequestError
from ata_integrations.execution.backend import Model
from ata_integrations.execution.driver import run_program
from ata_integrations.protocol.outputs import Answer, Report
from ata_integrations.protocol.request import Request
from ata_integrations.structure import identify


class _View(ABC):
    @abstractmethod
    def __rich__(self) -> RenderableType: ...

    def __repr__(self) -> str:
        return terminal.render_plain_text(self.__rich__())


@dataclass(frozen=True, repr=False)
class Result(_View):
    """An answer highlighted by sub-task, with the status of each sub-task."""

    text: str
    report: Report
    is_truncated: bool = False
    """Whether generation ended at the token limit."""

    def __rich__(self) -> RenderableType:
        return terminal.render_result(self.text, self.report, is_truncated=self.is_truncated)

    def _repr_html_(self) -> str:
        return html.render_result(self.text, self.report, is_truncated=self.is_truncated)


@dataclass(frozen=True, repr=False)
class Comparison(_View):
    """The unsteered and the steered answer to one prompt, with their latencies."""

    plain: Answer
    plain_seconds: float
    steered: Answer
    steered_seconds: float

    def __rich__(self) -> RenderableType:
        return terminal.render_comparison(self._build_columns(), self.steered.report)

    def _repr_html_(self) -> str:
        return html.render_comparison(self._build_columns(), self.steered.report)

    def _build_columns(self) -> list[tuple[str, Answer]]:
        return [
            (_format_caption("Plain", self.plain, self.plain_seconds), self.plain),
            (_format_caption("ATA", self.steered, self.steered_seconds), self.steered),
        ]


def show(result: Any) -> Result:
    """Return a view of an ``Answer``, a LangChain message or a LlamaIndex response.

    Print the view, or make it the last expression of a notebook cell.
    """
    if isinstance(result, Answer):
        return Result(result.text, result.report, result.finish_reason == "length")
    for attribute in ("response_metadata", "additional_kwargs", "metadata"):
        metadata = getattr(result, attribute, None)
        if isinstance(metadata, Mapping) and "ata" in metadata:
            report = metadata["ata"]
            # A query engine stores `finish_reason` inside the report.
            finish_reason = report.get("finish_reason", metadata.get("finish_reason"))
            return Result(_get_result_text(result), report, finish_reason == "length")
    raise RequestError(
        f"This {type(result).__name__} has no `ata` report. Pass the message or response that "
        "a model, a chain or a query engine of this package returned, not its text."
    )


def compare(llm: Any, prompt: Any, **settings: Any) -> Comparison:
    """Answer ``prompt`` with and without steering, and time both calls.

    ``llm`` is a model of either framework or a LangChain chain, and ``prompt`` is its input.
    Decoding is greedy unless a temperature is set, so that steering is the only difference.
    """
    source = create_source(llm, prompt)
    request = source.model.build_request("Hello", **settings)
    if request.steering.mode == "off":
        raise RequestError('With steering="off" there is nothing to compare; choose another mode.')
    if request.temperature is None:
        settings["temperature"] = 0
    _warm_up_models(source.model, has_structure=request.structure is not None)

    def generate_timed_answer(**overrides: Any) -> tuple[Answer, float]:
        start_time = time.perf_counter()
        answer = source.generate_answer(**settings | overrides)
        return answer, time.perf_counter() - start_time

    # The steered call runs first, so that prefix cache hits favor the unsteered one.
    steered = generate_timed_answer()
    return Comparison(*generate_timed_answer(steering="off", structure=None), *steered)


def _format_caption(name: str, answer: Answer, seconds: float) -> str:
    suffix = ", truncated at the token limit" if answer.finish_reason == "length" else ""
    return f"{name}: {seconds:.1f} s, {answer.output_tokens} tokens{suffix}"


def _get_result_text(result: Any) -> str:
    if hasattr(result, "message"):
        return result.message.content or ""
    return str(getattr(result, "text", result))


def _warm_up_models(model: Model, *, has_structure: bool) -> None:
    """Load the language model, and the identifier's encoder unless a structure is given."""
    request = Request.build(
        messages=[{"role": "user", "content": "Hello"}], max_tokens=2, steering="off"
    )
    run_program(model.answer_request(request))
    if not has_structure:
        identify("Name a river. Then name a city.")
