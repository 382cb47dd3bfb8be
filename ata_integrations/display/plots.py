"""Plots of attention and of head profiles. They require the ``plot`` extra.

Figures have a transparent background and gray text, so they work in light and dark themes.
"""

import io
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ata_integrations.errors import ProfileError
from ata_integrations.rendering.segments import get_subtask_color
from ata_integrations.steering.masks import DEFAULT_HEAD_COUNT
from ata_integrations.steering.profile import HeadProfile

if TYPE_CHECKING:
    from ata_integrations.display.attention import AttentionTrace

_FOREGROUND_COLOR = "#7c7c7c"
_RC_PARAMS: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor"), _FOREGROUND_COLOR),
    **dict.fromkeys(("xtick.color", "ytick.color"), _FOREGROUND_COLOR),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor"), "none"),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "figure.constrained_layout.use": True,
    "font.size": 11,
    "text.parse_math": False,
}


class _NotebookFigure(Figure):
    """A figure that a notebook renders without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


@rc_context(_RC_PARAMS)
def plot_attention(trace: "AttentionTrace") -> Figure:
    """Plot each sub-task's attention share per generated token, before and after masking."""
    leaf_count = trace.before.shape[1]
    figure = _NotebookFigure(figsize=(9, 1.2 + 1.1 * leaf_count))
    rows = figure.subplots(leaf_count, sharex=True, sharey=True, squeeze=False)[:, 0]
    for leaf_index, row in enumerate(rows):
        _draw_subtask(row, trace, leaf_index)
    for token_index, (previous, current) in enumerate(pairwise([None, *trace.active])):
        if current != previous:
            for row in rows:
                row.axvline(token_index, color=_FOREGROUND_COLOR, linestyle="--", linewidth=1)
    rows[-1].set(xlabel="generated token", xlim=(0, max(len(trace.active), 1)))
    figure.supylabel("share of attention", fontsize="medium")
    legend_handles = {
        "before masking": Line2D([], [], color=_FOREGROUND_COLOR, linewidth=1),
        "after masking": Patch(color=get_subtask_color(0)),
        "active": Patch(color=get_subtask_color(0), alpha=0.15, linewidth=0),
        "switch": Line2D([], [], color=_FOREGROUND_COLOR, linestyle="--", linewidth=1),
    }
    figure.legend(
        legend_handles.values(),
        legend_handles,
        loc="outside upper center",
        ncols=len(legend_handles),
    )
    return figure


def _draw_subtask(row: Axes, trace: "AttentionTrace", leaf_index: int) -> None:
    is_active = [active_index == leaf_index for active_index in trace.active]
    transform = row.get_xaxis_transform()
    row.stairs(
        is_active, fill=True, color=get_subtask_color(leaf_index), alpha=0.15, transform=transform
    )
    row.stairs(trace.after[:, leaf_index], fill=True, color=get_subtask_color(leaf_index))
    row.stairs(trace.before[:, leaf_index], color=_FOREGROUND_COLOR, linewidth=1)
    row.set_ylabel(f"sub-task {leaf_index + 1}", color=get_subtask_color(leaf_index))
    max_share = max(trace.before.max(initial=0.01), trace.after.max(initial=0))
    row.set_ylim(0, 1.05 * float(max_share))
    row.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


@rc_context(_RC_PARAMS)
def plot_heads(profile: HeadProfile | None) -> Figure:
    """Plot the heads of ``profile`` by layer: marker area is the score, filled is steered."""
    if not profile or not profile.heads:
        raise ProfileError("profile is None or has no heads. Create one with `ata calibrate`.")
    strengths = np.array([head.strength or 0 for head in profile.heads])
    is_steered = (
        strengths > 0 if strengths.any() else np.arange(len(strengths)) < DEFAULT_HEAD_COUNT
    )
    layers, heads, scores = np.array(
        [(head.layer, head.head, head.score) for head in profile.heads]
    ).T
    marker_areas = 6 + 110 * (scores - scores.min()) / (np.ptp(scores) or 1)

    figure = _NotebookFigure(figsize=(9, 2 + 0.13 * heads.max()))
    axes = figure.subplots()
    for mask, label, face_color, edge_color in [
        (is_steered, "steered", get_subtask_color(0), get_subtask_color(0)),
        (~is_steered, "not steered", "none", _FOREGROUND_COLOR),
    ]:
        points = layers[mask], heads[mask], marker_areas[mask]
        axes.scatter(
            *points, facecolors=face_color, edgecolors=edge_color, label=f"{label} ({mask.sum()})"
        )
    axes.set(xlabel="layer", ylabel="head")
    axes.set_title("The larger the dot, the better that head follows the active sub-task", size=11)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=2)
    return figure
