"""ARX, AR and FIR models, whose least prediction error one regression gives, with no compiling."""

from collections.abc import Sequence

import numpy as np

from jaxid.estimation.estimates import Estimates
from jaxid.estimation.result import Fit
from jaxid.estimation.task import Task
from jaxid.regression import linear
from jaxid.regression.regressors import lagged
from jaxid.sysid import regression
from jaxid.sysid.options import Options, is_helped
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.study import Study

Counts = Sequence[int]


def applies(study: Study, orders: Orders, options: Options) -> bool:
    """Whether the errors are linear in everything that is unknown."""
    return (
        orders.sizes.keys() <= {"a", "b"}
        and not (is_helped(options) or options.get("bounds"))
        and all(r.complete and r.doubt is None and not r.at_rest for r in study.records)
    )


def solved(study: Study, orders: Orders, task: Task) -> Fit:
    """The fit. A free initial state explains the first samples exactly, so they are left out."""
    count, outputs = len(task.layout.names), study.outputs
    values, factor, squares = np.zeros(count), np.zeros((count, count)), np.zeros(outputs)
    owners = np.concatenate(
        [np.repeat(np.arange(outputs), list(map(sum, table))) for table in orders.sizes.values()]
    )
    for i in range(outputs):
        own = np.flatnonzero(owners == i)
        skips = [record.unknown(orders.lag) + orders.memory[i] for record in study.records]
        R = triangle(study, i, orders.na[i], orders.nb[i], orders.nk[i], skips, task.model.offset)
        values[own], squares[i] = least_squares(R)
        factor[np.ix_(own, own)] = R[:-1, :-1]
    nobs, others = study.y.size, {}
    if outputs > 1:  # as the criterion with a noise level for each output has them
        variances = np.maximum(squares / len(study.y), 1e-32 * np.mean(study.y**2, axis=0) + 1e-150)
        misfit = nobs + len(study.y) * np.log(variances).sum()
        others = {"cost": misfit, "dispersion": nobs, "misfit": misfit, "noise": variances}
        factor /= np.sqrt(variances[owners])
    task.values = values
    return Fit(
        task, Estimates.direct(values, factor, nobs, squares.sum(), **others).resolved(False)
    )


def triangle(
    study: Study, i: int, na: Counts, nb: Counts, nk: Counts, skips: Counts, offset: bool
) -> np.ndarray:
    """The R of output `i`'s regressors and of that output, less each record's own offset."""
    triangles = []
    for record, skip in zip(study.records, skips, strict=True):
        y, u = record.y.T - record.y[:1].T * offset, record.u.T - record.before[:, None] * offset
        table = [np.ones((int(offset), y.shape[1])), *map(lagged, -y, [1] * len(y), na)]
        for signal, level, first, count in zip(
            u, record.before * (not offset), nk, nb, strict=True
        ):
            table.append(lagged(np.append([level] * first, signal), first, count)[:, first:])
        own = regression.triangle([*table, y[[i]]], slice(skip, None))
        triangles.append(own[offset:, offset:])
    return triangles[0] if len(triangles) == 1 else linear.triangle(triangles)


def least_squares(R: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients of a triangle's last column on the others, and the sum of squares left."""
    from scipy.linalg import lstsq

    scale = np.linalg.norm(R[:, :-1], axis=0) + 1e-300
    unit = lstsq(R[:, :-1] / scale, R[:, -1], 1e-12, check_finite=False, lapack_driver="gelsy")[0]
    coefficients = unit / scale
    return coefficients, np.sum((R[:, :-1] @ coefficients - R[:, -1]) ** 2)
