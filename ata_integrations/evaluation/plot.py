"""A plot of each method's gain over the baseline. Requires the `plot` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ata_integrations.errors import DataError, RequestError
from ata_integrations.evaluation.summary import SummaryRow
from ata_integrations.evaluation.tables import escape_name, format_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "osD^vP"


def validate_plot_path(path: Path) -> None:
    """Raise `RequestError` if matplotlib is missing or `path` has an unsupported suffix."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise RequestError("Plotting requires `pip install 'ata-integrations[plot]'`.") from error
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise RequestError(f"The plot path must end in .png, .svg or .pdf; got {path}.")


def save_plot(rows: Sequence[SummaryRow], path: str | Path) -> None:
    """Plot the gains and their intervals, with one panel per model and split."""
    validate_plot_path(path := Path(path))
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels: dict[str, list[SummaryRow]] = {}
    for row in rows:
        if row.gain is not None:
            panels.setdefault(format_title(row), []).append(row)
    if not panels:
        raise RequestError("There is no gain to plot: run the baseline and another method.")
    heights = [
        1.4 + 0.17 * len(panel) + 0.2 * len({row.suite for row in panel})
        for panel in panels.values()
    ]
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, panel) in zip(grid[:, 0], panels.items(), strict=True):
            _draw_panel(axes, title, panel)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise DataError(f"Cannot write {path}: {error.strerror}.") from error


def _draw_panel(axes: "Axes", title: str, rows: list[SummaryRow]) -> None:
    suites = list(dict.fromkeys(row.suite for row in rows))
    methods = list(dict.fromkeys(row.method for row in rows))
    for index, method in enumerate(methods):
        method_rows = [row for row in rows if row.method == method]
        colour, marker = f"C{index % 10}", _MARKERS[index % len(_MARKERS)]
        y_offset = 0.8 * ((index + 0.5) / len(methods) - 0.5)
        y_values = [suites.index(row.suite) + y_offset for row in method_rows]
        gains = [row.gain or 0.0 for row in method_rows]
        axes.plot(gains, y_values, marker, color=colour, label=escape_name(method))
        for row, y_value in zip(method_rows, y_values, strict=True):
            if row.interval:
                axes.hlines(y_value, *row.interval, color=colour)
    for index in range(0, len(suites), 2):
        axes.axhspan(index - 0.5, index + 0.5, color="0.95", zorder=0)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_yticks(range(len(suites)), [escape_name(suite) for suite in suites])
    axes.set_ylim(len(suites) - 0.5, -0.5)
    axes.set_xlabel("Gain over the baseline, in points, with its 95% interval")
    axes.set_title(title, loc="left", fontsize="medium")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
