"""`polyest` and its named cases."""

from typing import Any, Unpack

from jaxid.base.options import read_count
from jaxid.estimation.result import Fit
from jaxid.models.data import Data, Records
from jaxid.models.polynomial import Polynomial
from jaxid.sysid import polynomial_search, regression
from jaxid.sysid.batch import identified
from jaxid.sysid.options import Options
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.study import Study


def polyest(
    data: Records,
    na: Any = 0,
    nb: Any = 0,
    nc: Any = 0,
    nd: Any = 0,
    nf: Any = 0,
    nk: Any = 1,
    *,
    feedback: bool | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Estimate A(q) y(t) = B(q) / F(q) u(t - nk) + C(q) / D(q) e(t) by prediction error.

    No start is needed, and the data need no detrending. The parameters are "a", "b", "c", "d" and
    "f", without the leading 1 and the delay's zeros. `fit.model` is a `Polynomial`.

    Args:
        data: A `Data`, or a list of experiments on one system.
        na, nb, nc, nd, nf: The number of coefficients in each polynomial: one for all channels, or
            a table. `na` is outputs by outputs, `nb` and `nf` outputs by inputs.
        nk: The delay in samples, shaped as `nb`. 0 is direct feedthrough.
        feedback: Whether the input reacts to the output. By default the data are tested. If so, a
            model with no A, C or D gains a C and a D, without which it would be biased.
        options: `offset`, `initial`, `p0`, `fixed`, `bounds` and the others of `Options`.

    >>> import jaxid
    >>> u = jaxid.prbs(200)
    >>> y = 20 + jaxid.Polynomial(a=[-0.8], b=[0.5], nk=2).simulate(u)
    >>> fit = jaxid.polyest(jaxid.Data(y, u), na=1, nb=1, nk=2)
    >>> print(fit.params["a"].round(6), fit.params["b"].round(6), fit.model.offset.round(6))
    [-0.8] [0.5] [20.]
    """

    def estimator(study: Study, options: Options) -> Fit:
        orders = study.precedent or Orders.read(study, na, nb, nc, nd, nf, nk)
        study.expect(direct=0 in orders.delays, feedback=feedback)
        if not (study.precedent or orders.has_noise) and study.feedback:
            orders.require(study, options)
            orders = polynomial_search.with_noise_model(study, orders)
        return polynomial_search.estimate(study, orders, options)

    return identified(data, estimator, options)


def arx(data: Records, na: Any, nb: Any, nk: Any = 1, **options: Any) -> Fit:
    """A y = B u + e. See `polyest`."""
    return polyest(data, na=na, nb=nb, nk=nk, **options)


def armax(data: Records, na: Any, nb: Any, nc: Any, nk: Any = 1, **options: Any) -> Fit:
    """A y = B u + C e. See `polyest`."""
    return polyest(data, na=na, nb=nb, nc=nc, nk=nk, **options)


def ararx(data: Records, na: Any, nb: Any, nd: Any, nk: Any = 1, **options: Any) -> Fit:
    """A y = B u + e / D. See `polyest`."""
    return polyest(data, na=na, nb=nb, nd=nd, nk=nk, **options)


def ararmax(data: Records, na: Any, nb: Any, nc: Any, nd: Any, nk: Any = 1, **options: Any) -> Fit:
    """A y = B u + C / D e. See `polyest`."""
    return polyest(data, na=na, nb=nb, nc=nc, nd=nd, nk=nk, **options)


def oe(data: Records, nb: Any, nf: Any, nk: Any = 1, **options: Any) -> Fit:
    """Output error: y = B / F u + e. See `polyest`."""
    return polyest(data, nb=nb, nf=nf, nk=nk, **options)


def bj(data: Records, nb: Any, nc: Any, nd: Any, nf: Any, nk: Any = 1, **options: Any) -> Fit:
    """Box-Jenkins: y = B / F u + C / D e. See `polyest`."""
    return polyest(data, nb=nb, nc=nc, nd=nd, nf=nf, nk=nk, **options)


def fir(data: Records, nb: Any, nk: Any = 1, **options: Any) -> Fit:
    """A finite impulse response: y = B u + e. See `polyest`."""
    return polyest(data, nb=nb, nk=nk, **options)


def ar(data: Any, na: Any, **options: Any) -> Fit:
    """An autoregression, A y = e, of a `Data` or of the samples themselves. See `polyest`."""
    return polyest(_series(data), na=na, **options)


def arma(data: Any, na: Any, nc: Any, **options: Any) -> Fit:
    """A y = C e, with C invertible, of a `Data` or of the samples themselves. See `polyest`."""
    return polyest(_series(data), na=na, nc=nc, **options)


def yule_walker(data: Any, na: int, *, offset: bool = True) -> Polynomial:
    """The linear predictor of one series from the Yule-Walker equations. It is always stable.

    With `offset` the series is taken about its mean.

    >>> import jaxid
    >>> print(jaxid.yule_walker([1.0, -1.0, 1.0, -1.0], 1).a)
    [0.75]
    """
    study = Study(_series(data), "estimate")
    if study.outputs > 1:
        raise ValueError("yule_walker takes one series. For several, use ar.")
    if not all(record.complete for record in study.records):
        raise ValueError("yule_walker needs every sample. ar takes a series with missing values.")
    order = read_count(na, "na", 0)
    study.require(order, 0)
    mean = study.y.mean() * offset
    found, variances = regression.autoregression([r.y[:, 0] - mean for r in study.records], order)
    return Polynomial(found[-1][1:], dt=study.dt, offset=mean, noise_cov=variances[-1])


def _series(data: Any) -> Records:
    """Records with no input."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], Data):
        return [record.select(u=[]) for record in data]
    return data.select(u=[]) if isinstance(data, Data) else Data(data)
