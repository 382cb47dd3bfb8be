import numpy as np
import pytest

from ata_integrations.display.attention import AttentionTrace
from ata_integrations.display.plots import plot_attention, plot_heads
from ata_integrations.errors import ProfileError
from ata_integrations.steering.masks import DEFAULT_HEAD_COUNT


def test_missing_profile_is_rejected():
    with pytest.raises(ProfileError, match="ata calibrate"):
        plot_heads(None)


@pytest.mark.parametrize(("active", "switches"), [([None, 0, 0, 1], [1, 3]), ([], [])])
def test_attention_plot_marks_subtask_switches(active, switches):
    shares = np.full((len(active), 2), 0.2, np.float32)
    figure = plot_attention(AttentionTrace(None, shares, shares / 2, active))
    assert [row.get_ylabel() for row in figure.axes] == ["sub-task 1", "sub-task 2"]
    assert [line.get_xdata()[0] for line in figure.axes[1].lines] == switches
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_head_plot_contains_every_head(tiny):
    profile = tiny.engine.profile
    steered, unsteered = (
        points.get_offsets() for points in plot_heads(profile).axes[0].collections
    )
    assert steered.tolist() == [
        [head.layer, head.head] for head in profile.heads[:DEFAULT_HEAD_COUNT]
    ]
    assert len(steered) + len(unsteered) == len(profile.heads)
