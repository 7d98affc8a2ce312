"""How `procest` and `tfest` find their channels."""

import dataclasses
from typing import Any

import numpy as np

from jaxid.estimation.result import Fit
from jaxid.models.conditioning import butterworth
from jaxid.models.data import Data
from jaxid.sysid import continuous_starts, polynomial_search, regression
from jaxid.sysid.continuous import Channels, Pair
from jaxid.sysid.delays import Delays, delay_ranges
from jaxid.sysid.options import Options, is_cut_short, is_helped
from jaxid.sysid.polynomials import Orders
from jaxid.sysid.search import Search
from jaxid.sysid.study import Study

_DISTURBANCES = {"none": (0, 0), "arma1": (1, 1), "arma2": (2, 2)}


def estimate(study: Study, forms: Any, disturbance: Any, focus: Any, options: Options) -> Fit:
    """The channels of these forms with the least error."""
    if not study.inputs:
        raise ValueError("The data have no input. For a time series, use ar or arma.")
    plant = Channels(tuple(map(tuple, forms)), ((0, 0),) * study.outputs, _weighting(focus, study))
    if not any(plant.each()):
        raise ValueError("Every channel is None, so there is nothing to estimate.")
    orders = _read_disturbance(disturbance)
    predicts = isinstance(focus, str) and focus == "prediction"
    if not study.is_even and (plant.weighting or (orders and any(orders))):
        raise ValueError("A disturbance or a band needs even times. Use data.resample(dt).")
    direct = any(form.zeros == form.poles + form.integrates for _, form, _ in plant.each())
    study.expect(direct or study.data[0].hold == "linear")
    _require(study, plant, orders or (0, 0), options)
    chooses = orders is None and predicts and study.feedback
    has_noise = predicts and orders and any(orders) and not study.records[0].at_rest
    filters = [_scan_filter(study, plant, i, bool(has_noise)) for i in range(study.outputs)]
    ranges = delay_ranges(plant, options) / study.dt
    scans = [
        continuous_starts.guesses(study, i, row, ranges[i], filters[i])
        for i, row in enumerate(plant.forms)
    ]
    left = [errors for _, errors in scans]
    noise = tuple(regression.arma_orders(v) if chooses else orders or (0, 0) for v in left)
    structure = study.precedent or (dataclasses.replace(plant, noise=noise) if predicts else plant)
    found = {(i, j): own for i, (row, _) in enumerate(scans) for j, own in row.items()}
    unstable = [pair for pair, own in found.items() if own[0].is_unstable]
    search = _search(study, structure, options, unstable)
    best = _best(search, structure, found, left)
    fit = search.finish(best)
    return fit if predicts else search.finish(best, _disturbance(study, fit, orders or (0, 0)))


def _scan_filter(study: Study, plant: Channels, i: int, has_noise: bool) -> np.ndarray:
    """A finite filter that weights the errors of output `i` about as the search will."""
    if plant.weighting:
        num, den = map(np.array, plant.weighting)
        pulse = regression.through(num, den, np.eye(1, max(study.count // 8, 2))[0])
        return pulse[: np.flatnonzero(np.abs(pulse) > 1e-4 * np.abs(pulse).max())[-1] + 1]
    if has_noise or study.feedback:
        return study.long_model([1] * study.inputs).a[i, i]
    return regression.ONE


def _best(search: Search, structure: Channels, found: Any, left: Any) -> Fit:
    """The best fit from the guesses `found` for each channel, which leave the errors `left`."""
    dt = search.study.dt
    fitted = [regression.arma(v, *sizes) for v, sizes in zip(left, structure.noise, strict=True)]
    noise, forms = [each[:2] for each in fitted], {pair: f for pair, f, _ in structure.each()}
    best = {pair: own[0] for pair, own in found.items()}
    rivals = [best | {pair: guess} for pair, own in found.items() for guess in own[1:]]
    starts = (
        structure.parameters({k: g.parameters(forms[k], dt) for k, g in start.items()}, noise)
        for start in [best, *rivals]
    )
    delays = Delays(search, structure)
    longest = max(guess.delay for guess in best.values())
    search.pose(longest + 1 if delays.names else 0, np.array([each[2] for each in fitted]))
    fit = search.best(starts)
    if not is_cut_short(fit, search.options):
        fit = delays.settled(search.refined(_in_order(search, structure, delays.moved(fit))))
    return fit


def _search(study: Study, structure: Channels, options: Options, unstable: list[Pair]) -> Search:
    """`unstable` holds the places of the channels that are."""
    span = study.dt * max(len(record.y) for record in study.records)
    bounds: dict[str, Any] = {}
    log = []
    for pair, form, prefix in structure.each():
        own, negative = form.bounds(study.dt, span), form.lags[:1] if pair in unstable else ()
        own |= {name: (-own[name][1], -own[name][0]) for name in negative}
        bounds |= {prefix + name: ends for name, ends in own.items()}
        log += [prefix + name for name in form.positive if name not in negative]
    like = structure.example()
    return Search(study, structure, like, options, bounds=bounds, log=log, unstable=bool(unstable))


def _in_order(search: Search, structure: Channels, fit: Fit) -> Fit:
    """`fit` with the longest lag first, unless the user has stated something of the lags."""
    values, names = fit._found.values.copy(), search.layout.all_names
    stated = set(names if search.options.get("prior") else search.options.get("bounds") or ())
    for _, form, prefix in structure.each():
        places = [names.index(prefix + name) for name in form.lags]
        is_free = np.isnan(search.known[places]).all() and stated.isdisjoint(
            names[k] for k in places
        )
        if is_free and (values[places] > 0).all():
            values[places] = np.sort(values[places])[::-1]
    return fit if np.array_equal(values, fit._found.values) else search.attempt(values)


def _disturbance(study: Study, fit: Fit, orders: Pair) -> dict[str, Any]:
    """The attributes of a noise model of the simulation error, which leaves the plant as it is."""
    plain = fit.model._muted()
    errors = [
        d._with(y=d.y - plain.predict_ahead(d, None, initial=study.initial)) for d in study.data
    ]
    noise, variances = [], []
    for i in range(study.outputs):
        series: list[Data] = [error.select(i, []) for error in errors]
        variances.append(np.nanvar(np.concatenate([each.y for each in series])))
        if any(orders):
            own = Study(series, "estimate")
            model = Orders.read(own, 0, 0, *orders, 0, 0)
            found = polynomial_search.estimate(own, model, {})
            noise.append(tuple(found.params.get(name, np.zeros(0)) for name in "cd"))
            variances[-1] = found.noise**2
    return {"_noise": tuple(noise) or None, "noise_cov": np.diag(variances)}


def _require(study: Study, plant: Channels, orders: Pair, options: Options) -> None:
    unknowns, needs = np.full(study.outputs, sum(orders)), np.zeros(study.inputs, int)
    for (i, j), form, _ in plant.each():
        count = form.poles + form.zeros + 1 + form.delayed
        unknowns[i], needs[j] = unknowns[i] + count, max(needs[j], count)
    helped = is_helped(options)
    study.require(1 if helped else int(unknowns.max()), plant.states // study.outputs + max(orders))
    study.require_excitation(np.minimum(needs, 1) if helped else needs, options.get("offset", True))


def _read_disturbance(disturbance: Any) -> Pair | None:
    """nc and nd, or None to choose them."""
    if isinstance(disturbance, str | None):
        name = (disturbance or "none").lower()
        if name == "auto" or name in _DISTURBANCES:
            return _DISTURBANCES.get(name)
    elif np.shape(disturbance) == (2,) and all(n == int(n) >= 0 for n in disturbance):
        return int(disturbance[0]), int(disturbance[1])
    raise ValueError(
        f"disturbance must be 'auto', None, 'arma1', 'arma2' or (nc, nd), not {disturbance!r}."
    )


def _weighting(focus: Any, study: Study) -> Any:
    """The filter through which the errors pass, for a focus on a band."""
    if isinstance(focus, str) and focus in ("prediction", "simulation"):
        return None
    if isinstance(focus, str) or np.shape(focus) != (2,):
        raise ValueError(
            f"focus must be 'prediction', 'simulation' or a band (low, high), not {focus!r}."
        )
    design = butterworth(focus, 2, study.dt, "ba")
    return None if design is None else tuple(tuple(map(float, p)) for p in design)
