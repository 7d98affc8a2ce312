"""How `polyest` finds a member of the polynomial family."""

import dataclasses
import functools

import numpy as np

from jaxid.estimation.result import Fit
from jaxid.sysid import direct, polynomial_starts
from jaxid.sysid.options import Options
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.search import Search
from jaxid.sysid.study import LongModel, Study

_CLEAR = 4  # standard errors


def estimate(study: Study, orders: Orders, options: Options) -> Fit:
    """The member with the least prediction error."""
    orders.require(study, options)
    unstable = "f" in orders.sizes and study.unstable
    search = Search(study, orders, orders.filled(), options, unstable=unstable)
    if direct.applies(study, orders, options):
        return search.finish(direct.solved(study, orders, search.pose(orders.lag)))
    long = orders.long_model(study)
    search.pose(orders.lag, long.variances)
    starts = polynomial_starts.starts(study, orders)
    fit = search.best(starts, functools.partial(_is_beyond_doubt, long, orders))
    return search.finish(search.refined(fit))


def with_noise_model(study: Study, orders: Orders) -> Orders:
    """`orders` with a C and a D, without which an estimate in closed loop is biased."""
    nc, nd = zip(*polynomial_starts.noise_orders(study, orders), strict=True)
    return dataclasses.replace(orders, nc=nc, nd=nd)


def _is_beyond_doubt(long: LongModel, orders: Orders, fit: Fit) -> bool:
    """Whether a fit predicts as well as the long model, with no coefficient to spare."""
    last = np.cumsum([n for table in orders.sizes.values() for row in table for n in row if n]) - 1
    clear = np.abs(fit._found.values[last]) >= _CLEAR * fit._errors[last]
    return fit.success and bool(clear.all()) and long.is_matched(fit)
