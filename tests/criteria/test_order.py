"""Order statistics, against a sort."""

import jax
import numpy as np
from numpy.testing import assert_array_equal

from jaxid.base import xla
from jaxid.criteria.order import median, ranked


def test_ranks_and_medians_of_awkward_samples():
    rng = np.random.default_rng(0)
    normal = np.abs(rng.normal(size=(6, 101)))
    sizes = np.vstack([normal, normal.round(), normal**40, 0 * normal, 1 / normal**9, 1e9 + normal])
    used = rng.random(sizes.shape) < 0.8
    counts = used.sum(axis=1)
    ranks = np.r_[1, counts[1], rng.integers(1, counts[2:] + 1)]
    with xla.precision():
        found = jax.jit(jax.vmap(lambda s, u, k, n: (ranked(s, u, k), median(s, u, n))))
        picked, middles = found(sizes, used, 1.0 * ranks, 1.0 * counts)
    rows = [np.sort(row[mask]) for row, mask in zip(sizes, used, strict=True)]
    assert_array_equal(picked, [row[k - 1] for row, k in zip(rows, ranks, strict=True)])
    assert_array_equal(middles, [*map(np.median, rows)])
