"""The stored form of a `Fit`: a dict of plain values, so that it outlives this code.

Format 1. A change to the keys or their meaning takes a new number, a migration in `restore`, and
a stored example in the tests.
"""

import pickle
from typing import Any

import numpy as np

from jaxid.base.parameters import flatten_parameters, layout_of
from jaxid.base.reading import Reading
from jaxid.base.tree import flatten
from jaxid.criteria.choice import KINDS
from jaxid.criteria.noise import Noise
from jaxid.criteria.prior import Prior
from jaxid.estimation.estimates import Estimates
from jaxid.estimation.inputs import Inputs
from jaxid.estimation.staging import Solved
from jaxid.estimation.starts import Census
from jaxid.estimation.task import Task
from jaxid.solvers.methods import METHODS, read_method
from jaxid.solvers.stopping import Limits

FORMAT = 1
_PLAIN = "y", "values", "low", "high", "dtype", "members", "minimum_norm", "seed"


class StoredModel:
    """A model that is unpickled at its first call.

    Code that was pickled by value loads only in the same Python, and code that was pickled by
    name only where it can be imported. Neither must keep the estimates from opening.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._model: Any = None

    def load(self) -> Any:
        if self._model is None:
            self._model = pickle.loads(self.data)
        return self._model

    def __call__(self, *args: Any) -> Any:
        return self.load()(*args)

    def __getattr__(self, name: str) -> Any:
        if name not in ("prepare", "fingerprint", "positions", "amend", "following", "at_times"):
            raise AttributeError(name)
        return getattr(self.load(), name)


def store(solved: Solved, derived: dict[str, Any]) -> dict[str, Any]:
    """Everything in a result, as built-in and NumPy values."""
    task, estimates, census = solved
    layout, prior, settings = task.layout, task.prior, vars(task.criterion)
    return {
        "format": FORMAT,
        "model": _dumps(task.model),
        "p": _dumps(layout.build(np.zeros(len(layout.all_names)))),
        "fixed": list(layout.fixed),
        "log": list(layout.logged),
        "x": _dumps(task.x.build()),
        "x_batched": task.x.batched,
        "reading": task.x.reading._asdict(),
        "noise": task.noise._asdict(),
        "criterion": (
            type(task.criterion).__name__,
            {k: _dumps(v) if callable(v) else v for k, v in settings.items()},
        ),
        "prior": prior and prior._asdict() | {"density": prior.density and _dumps(prior.density)},
        "method": task.method.name,
        "limits": task.limits._asdict(),
        **{name: getattr(task, name) for name in _PLAIN},
        "estimates": {
            name: value if value is None or isinstance(value, dict) else np.asarray(value)[()]
            for name, value in estimates._asdict().items()
        },
        "census": census and census._asdict(),
        "derived": derived,
    }


def restore(stored: dict[str, Any]) -> tuple[Solved, dict[str, Any]]:
    """The inverse of `store`."""
    if stored["format"] > FORMAT:
        raise ValueError(
            f"This fit is stored in format {stored['format']}, which needs a newer jaxid."
        )
    tree, leaves = flatten_parameters(pickle.loads(stored["p"]))
    x_tree, arrays = flatten(
        pickle.loads(stored["x"]), lambda node: node if isinstance(node, np.ndarray) else None
    )
    kind, settings = stored["criterion"]
    prior = stored["prior"]
    task = Task(
        model=StoredModel(stored["model"]),
        x=Inputs(x_tree, arrays, stored["x_batched"], Reading(**stored["reading"])),
        layout=layout_of(tree, [leaf.shape for leaf in leaves], stored["fixed"], stored["log"]),
        noise=Noise(**stored["noise"]),
        criterion=KINDS[kind](
            **{k: StoredModel(v) if type(v) is bytes else v for k, v in settings.items()}
        ),
        prior=prior
        and Prior(**prior | {"density": prior["density"] and StoredModel(prior["density"])}),
        method=read_method(stored["method"] if stored["method"] in METHODS else "lbfgs"),
        limits=Limits(**stored["limits"]),
        **{name: stored[name] for name in _PLAIN},
    )
    census = stored["census"] and Census(**stored["census"])
    return Solved(task, Estimates(**stored["estimates"]), census), stored["derived"]


def _dumps(value: Any) -> bytes:
    import cloudpickle  # unlike pickle, it takes lambdas and classes defined in a notebook

    return value.data if isinstance(value, StoredModel) else cloudpickle.dumps(value)
