"""Bootstrap confidence intervals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLE_COUNT = 10_000
_MAX_BATCH_ROWS = 2**20


def compute_bootstrap_interval(
    strata: Sequence[NDArray[Any]], statistic: Callable[..., NDArray[Any]]
) -> tuple[float, float]:
    """Return the seeded 95% percentile interval of `statistic(*strata)`.

    Each stratum is a [row_count, ...] array whose rows are resampled whole, so the columns of a
    row stay paired. `statistic` maps one [batch, row_count, ...] array per stratum to [batch].
    """
    from scipy.stats import bootstrap  # Slow to import.

    def compute_statistic(*row_indices: NDArray[np.int64], axis: int) -> NDArray[Any]:
        pairs = zip(strata, row_indices, strict=True)
        resamples = (stratum[indices[..., : len(stratum)]] for stratum, indices in pairs)
        return np.asarray(statistic(*resamples), dtype=float)

    # scipy needs two observations per sample, so a single row's index is passed twice.
    samples = [np.arange(max(len(stratum), 2)) % len(stratum) for stratum in strata]
    interval = bootstrap(
        samples,
        compute_statistic,
        n_resamples=RESAMPLE_COUNT,
        batch=max(_MAX_BATCH_ROWS // sum(map(len, samples)), 1),
        vectorized=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(interval.low), float(interval.high)
