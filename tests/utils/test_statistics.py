import numpy as np
import pytest

from ata_integrations.utils.statistics import compute_bootstrap_interval


def test_interval_of_mean_matches_normal_approximation():
    interval = compute_bootstrap_interval([np.arange(400) % 2], lambda rows: rows.mean(-1))
    assert interval == pytest.approx((0.451, 0.549), abs=0.003)


def test_columns_of_a_row_are_resampled_together():
    pairs = np.stack([np.arange(50) + 3, np.arange(50)], axis=1)
    interval = compute_bootstrap_interval([pairs], lambda rows: (rows @ [1, -1]).mean(-1))
    assert interval == (3, 3)


def test_strata_are_resampled_separately_and_may_have_one_row():
    strata = [np.array([100]), np.array([0, 1])]
    interval = compute_bootstrap_interval(strata, lambda a, b: a.sum(-1) + b.sum(-1))
    assert interval == (100, 102)
