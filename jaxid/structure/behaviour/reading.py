"""Any model that jaxid fits, read for structural analysis."""

import dataclasses
from typing import Any

from jaxid.base.parameters import Names
from jaxid.base.reading import Reading, first_reading
from jaxid.models.dynamic import Dynamic
from jaxid.structure.algebra.expression import Unsupported
from jaxid.structure.behaviour.dynamic import read_dynamic
from jaxid.structure.behaviour.kinds import Behaviour
from jaxid.structure.behaviour.linear import (
    as_transfer,
    built,
    read_build,
    read_channel,
    sampled_behaviour,
)
from jaxid.structure.behaviour.static import read_function
from jaxid.structure.subject import Subject, is_build, read_subject


@dataclasses.dataclass(frozen=True)
class Specimen:
    """A model in two forms: as expressions, and as a function to run."""

    subject: Subject
    build: Any = None  # the model as given, if it is a function that returns a StateSpace

    def behaviour(self) -> Behaviour:
        """The expressions. `Unsupported` is raised if there are none."""
        subject = self.subject
        try:
            if self.build is not None:
                return read_build(self.build, subject.layout, subject.values)
            if isinstance(subject.model, Dynamic):
                system = read_dynamic(subject)
                return as_transfer(system) or system
            if hasattr(getattr(subject.model, "form", None), "channel"):  # a process model
                return read_channel(subject.model.form.channel, subject.layout, subject.values)
            return read_function(subject)
        except ZeroDivisionError:
            raise Unsupported("a division by zero") from None


def read_specimen(model: Any, p: Any, x: Any, fixed: Names = ()) -> Specimen:
    """Read the arguments at the current precision."""
    if not is_build(model, x):
        try:
            return Specimen(read_subject(model, p, x, fixed))
        except TypeError as error:
            if x is None:
                error.add_note("No x was given. Pass one as fit would get it.")
            raise

    def attempt(reading: Reading) -> Any:
        layout, values = reading.point(p, fixed)
        return built(model, layout.build(values))

    sampled = sampled_behaviour(model, first_reading(attempt))
    return Specimen(read_subject(sampled, p, None, fixed), model)
