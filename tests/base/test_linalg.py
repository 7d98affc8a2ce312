"""The small factorisations, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxid.base import linalg, xla


@pytest.mark.parametrize("count", [1, 4, 7, 16, 40])
def test_regressions_match_numpy(count):
    @jax.jit
    def both(vectors, use):
        matrix = linalg.gram(vectors).at[-1, -1].set(0)
        factor = linalg.triangle(vectors)
        return linalg.regress_gram(matrix, use, 1e-15), linalg.regress(factor.T, use, 1e-24)

    for seed in range(10):
        rng = np.random.default_rng(seed)
        vectors = rng.normal(size=(count + 1, 90)) * 10.0 ** rng.integers(-6, 6, (count + 1, 1))
        use = (rng.uniform(size=count) < 0.7) | (np.arange(count) == 0)
        used = vectors[:-1][use]
        norms = np.linalg.norm(used, axis=1)
        inverse = np.linalg.pinv(used.T / norms) / norms[:, None]
        with xla.precision():
            results = jax.tree.map(np.asarray, both(vectors, use))
        for coefficients, explained, unit in results:
            assert_allclose(coefficients[use], inverse @ vectors[-1], rtol=1e-9)
            assert_allclose(explained, np.sum((coefficients @ vectors[:-1]) ** 2), rtol=1e-9)
            assert_allclose(unit[np.ix_(use, use)], inverse @ inverse.T, rtol=1e-8)
            assert not coefficients[~use].any() and not unit[~use].any()
