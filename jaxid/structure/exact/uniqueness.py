"""The global test: which unknowns have a single value in all the solutions.

Unknowns that are not identifiable are first fixed, as few as will do. That leaves finitely many
solutions, and loses no value that an identifiable unknown could take.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from jaxid.structure.algebra.deadline import Abandoned, Deadline
from jaxid.structure.algebra.expression import FUNCTIONS, ZERO, Name, scramble
from jaxid.structure.algebra.numbers import Echelon, Jacobian
from jaxid.structure.behaviour.kinds import Curve, System
from jaxid.structure.exact.elimination import Elimination
from jaxid.structure.exact.equations import Equations
from jaxid.structure.exact.local import Local
from jaxid.structure.exact.relaxation import relaxed, relaxed_rank


class Uniqueness(NamedTuple):
    """What algebra has shown."""

    unique: set[Name]
    solutions: int | None = None  # at most this many, over the complex numbers
    complete: bool = False  # whether there are exactly that many, so that the rest are not unique


def decide(local: Local, fixed: Iterable[Name], deadline: Deadline) -> Uniqueness:
    """Show as many unknowns to be unique as time allows."""
    behaviour, unique = local.behaviour, set[Name]()
    if not behaviour.rational:
        with contextlib.suppress(Abandoned, ArithmeticError):
            unique.update(_relaxed(local, deadline))
        return Uniqueness(unique)
    if _rank_is_rounded(local):
        return Uniqueness(unique)
    unknowns = [name for name in behaviour.unknowns if name not in fixed]
    cheapest = functools.partial(_eliminate, local)
    if isinstance(behaviour, Curve):
        cheapest = functools.partial(Equations.match_curve, curve=behaviour, target=behaviour)
    system = behaviour.system()
    if system is None or not system.rates:
        return _solved(unknowns, cheapest, deadline)
    if (first := _solved(unknowns, cheapest, deadline.share(0.8))).complete:
        return first
    # With many states, the Taylor coefficients alone may give the unknowns one after another.
    batches = itertools.islice(system.batches(), len(unknowns) + system.latency)
    second = _solved(unknowns, functools.partial(_observe, batches), deadline)
    return first._replace(unique=first.unique | second.unique)


def _solved(
    unknowns: list[Name], pose: Callable[[Equations], None], deadline: Deadline
) -> Uniqueness:
    """What follows from the equations that `pose` notes. Some of them may be enough."""
    try:
        equations = Equations(unknowns, deadline)
    except Abandoned:
        return Uniqueness(set())
    complete, count = False, None
    with contextlib.suppress(Abandoned, ZeroDivisionError):
        pose(equations)
        complete = True
    with contextlib.suppress(Abandoned):
        equations.finish()
        count = equations.solutions()
    return Uniqueness(equations.determined(), count, complete and bool(count))


def _eliminate(local: Local, equations: Equations) -> None:
    """Note the short equations that are left without the states, and then the observations."""
    elimination = Elimination(cast(System, local.behaviour), equations)
    with contextlib.suppress(Abandoned):
        elimination.run()
    with contextlib.suppress(ZeroDivisionError):
        if left := len(equations.unknowns) - len(equations.determined()):
            links = elimination.links()
            # Too few equations at a time would leave curves of solutions, which cost far more.
            orders = itertools.islice(elimination.remainder(), max(left - len(links), 1) + 1)
            batches = list(itertools.chain(*orders)), *([link] for link in links)
            _take(equations, ((batch, [ZERO] * len(batch)) for batch in batches))
    _observe(local.thorough(), equations)


def _observe(batches: Iterable[list[Any]], equations: Equations) -> None:
    """Note observations. Once finitely many solutions are left, each costs little."""
    _take(equations, ((batch, batch) for batch in batches))


def _take(equations: Equations, batches: Iterable[tuple[list[Any], list[Any]]]) -> None:
    for expressions, targets in batches:
        if len(equations.determined()) == len(equations.unknowns):
            return
        equations.match(expressions, targets)
        equations.solve()


def _relaxed(local: Local, deadline: Deadline) -> Iterator[Name]:
    """The unique unknowns. A function is known once its argument is, and for most the reverse."""
    ((relaxation, batches),) = relaxed([local.behaviour], deadline)
    waiting = dict(relaxation.functions)
    loose = relaxed_rank(local.behaviour, relaxation, batches, deadline)
    known = list(loose.observations)
    while True:
        fixed = loose.to_fix(loose.jacobian.unknowns[::-1])
        unknowns = [name for name in loose.jacobian.unknowns if name not in fixed]
        equations, news = Equations(unknowns, deadline, relaxation.truth), []
        for batch in (*known, None):
            if batch is None:
                equations.finish()
            else:
                _observe([batch], equations)
            yield from (n for n in equations.determined() if loose.determines(relaxation.symbol(n)))
            for key, (argument, value) in list(waiting.items()):
                clues = (argument, value) if FUNCTIONS[key[0]].one_to_one else (argument,)
                if any(equations.determines(a) and loose.determines(a) for a in clues):
                    news += waiting.pop(key)
            if news:
                break
        else:
            return
        known.insert(0, news)
        for row in loose.jacobian.rows(news):
            loose.span.add(row)


def _rank_is_rounded(local: Local) -> bool:
    """Whether rounded constants, taken at their word, seem to determine more than they do."""
    if local.jacobian.digits is None:
        return False
    exact = Jacobian(local.jacobian.unknowns, scramble, None)
    return len(Echelon(exact.rows(list(itertools.chain(*local.observations))))) != local.rank
