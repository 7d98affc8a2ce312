"""Integration as a JAX primitive.

A loop of unknown length has no reverse mode, and `custom_vjp` has no forward mode. A primitive
can have both. Forward mode integrates the state and all its directions together, with one step
size that suits them all, and reverse mode is the adjoint. Each of those is again this primitive,
so they nest.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, Var, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxid.base import xla
from jaxid.models.integration import adjoint
from jaxid.models.integration.fields import Blocks, Problem, chosen, lift, replaced
from jaxid.models.integration.march import Scheme, march

Flags = tuple[bool, ...]  # one for each array of a problem


def integrate(scheme: Scheme, problem: Problem) -> tuple[Blocks, Array]:
    """The state at the end of each interval, and a report: the `Outcome` and the `s` reached."""
    arrays, structure = jax.tree.flatten(problem)
    report, *states = _Forward(scheme, structure, False, (False,) * len(arrays)).bind(*arrays)
    return states, report


@dataclasses.dataclass(frozen=True)
class _Call(abc.ABC):
    """One use of the primitive. Its operands begin with a problem's arrays, and end with a
    tangent for each of those that is `moving`."""

    scheme: Scheme
    structure: Any
    members: bool  # whether every array has a leading axis of independent problems
    moving: Flags

    @abc.abstractmethod
    def run(self, *operands: Any) -> list[Array]:
        """The results for one member."""

    @abc.abstractmethod
    def jvp(self, operands: Sequence[Any], moving: Flags, tangents: list[Any]) -> Any:
        """The results and their tangents. Here `moving` has a flag for every operand."""

    @abc.abstractmethod
    def transpose(self, cotangents: list[Any], operands: Sequence[Any]) -> list[Any]:
        """The cotangents of the last operands, in which the results are linear."""

    def bind(self, *operands: Any) -> list[Any]:
        return _primitive.bind(*operands, **self.params(map(jax.typeof, operands)))

    def params(self, avals: Iterable[Any]) -> dict[str, Any]:
        types = tuple((aval.shape, aval.dtype) for aval in avals)
        return {"call": self, "body": _body(self, types, jax.dtypes.canonicalize_dtype(float))}

    def known_part(self, unknown: Sequence[bool]) -> "_Call | None":
        """The call for the states, if only the tangents are `unknown`, as in reverse mode."""
        count = len(self.moving)
        splits = isinstance(self, _Forward) and any(unknown) and not any(unknown[:count])
        return self.along((False,) * count) if splits else None

    def along(self, moving: Flags) -> Self:
        return dataclasses.replace(self, moving=moving)

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function) if self.members else function

    def batch(self, operands: Sequence[Any], axes: Sequence[Any], size: int) -> Any:
        """The results for operands that may have a batch axis, and the axis of each."""
        spread = [batching.bdim_at_front(*pair, size) for pair in zip(operands, axes, strict=True)]
        if xla.on_cpu():  # in turn, so that no member waits for another's steps
            flags = [axis is not None for axis in axes]
            own = chosen(spread, flags)
            results = lax.map(lambda member: self.bind(*replaced(operands, flags, member)), own)
        elif self.members:
            results = self.bind(*[lax.collapse(operand, 0, 2) for operand in spread])
            results = [result.reshape(size, -1, *result.shape[1:]) for result in results]
        else:
            results = dataclasses.replace(self, members=True).bind(*spread)
        return results, [0] * len(results)


@dataclasses.dataclass(frozen=True)
class _Forward(_Call):
    """A report, the blocks of states, and then their tangents, which have directions last."""

    def run(self, *operands: Any) -> list[Array]:
        states, end = march(*self._lifted(operands))
        return [jnp.stack([end.outcome.astype(end.s.dtype), end.s]), *states]

    def jvp(self, operands: Sequence[Any], moving: Flags, tangents: list[Any]) -> Any:
        if any(self.moving):

            def as_one_problem(*operands: Any) -> list[Array]:
                states, report = integrate(*self._lifted(operands))
                return [report, *states]

            return _jvp_by(self.each(as_one_problem), operands, moving, tangents)
        report, *blocks = self.along(moving).bind(*operands, *[t[..., None] for t in tangents])
        half, still = len(blocks) // 2, ad.Zero(jax.typeof(report).to_tangent_aval())
        return [report, *blocks[:half]], [still, *[block[..., 0] for block in blocks[half:]]]

    def transpose(self, cotangents: list[Any], operands: Sequence[Any]) -> list[Any]:
        count, weights = len(self.moving), cotangents[len(cotangents) // 2 + 1 :]
        pull = _Backward(self.scheme, self.structure, self.members, (False,) * count, self.moving)
        gradients = functools.partial(pull.bind, *operands[:count])
        if weights[0].shape[-1] > 1:
            return jax.vmap(gradients, -1, -1)(*weights)
        return [gradient[..., None] for gradient in gradients(*[w[..., 0] for w in weights])]

    def batch(self, operands: Sequence[Any], axes: Sequence[Any], size: int) -> Any:
        count = len(self.moving)
        if any(axis is not None for axis in axes[:count]):
            return super().batch(operands, axes, size)
        # Only the tangents are batched: they are more directions for the same state.
        pairs = zip(operands[count:], axes[count:], strict=True)
        tangents = [jnp.moveaxis(batching.bdim_at_front(*pair, size), 0, -2) for pair in pairs]
        results = self.bind(*operands[:count], *[lax.collapse(t, t.ndim - 2) for t in tangents])
        known = len(results) // 2 + 1
        blocks = [block.reshape(*block.shape[:-1], size, -1) for block in results[known:]]
        return results[:known] + blocks, [None] * known + [block.ndim - 2 for block in blocks]

    def _lifted(self, operands: Sequence[Any]) -> tuple[Scheme, Problem]:
        """The problem, with sensitivity equations for the tangents."""
        count = len(self.moving)
        problem = self.structure.unflatten(operands[:count])
        if not any(self.moving):
            return self.scheme, problem
        tangents = replaced([None] * count, self.moving, operands[count:])
        field, problem = lift(self.scheme.field, problem, self.structure.unflatten(tangents))
        return dataclasses.replace(self.scheme, field=field), problem


@dataclasses.dataclass(frozen=True)
class _Backward(_Call):
    """The gradient of Σ weights · states by the `wanted` arrays; with tangents, its change.

    The weights follow the problem's arrays among the operands.
    """

    wanted: Flags

    def run(self, *operands: Any) -> list[Array]:
        arrays, weights, tangents = self._parts(operands)

        def gradient(*arrays: Any) -> list[Array]:
            problem = self.structure.unflatten(arrays)
            return adjoint.pull_back(self.scheme, self.wanted, problem, weights)

        return (
            _jvp_by(gradient, arrays, self.moving, tangents)[1] if tangents else gradient(*arrays)
        )

    def jvp(self, operands: Sequence[Any], moving: Flags, tangents: list[Any]) -> Any:
        if any(self.moving):
            return _jvp_by(self.each(self.run), operands, moving, tangents)
        arrays, weights, _ = self._parts(operands)
        own, terms = moving[: len(arrays)], []
        if any(own):
            terms.append(self.along(own).bind(*operands, *tangents[: sum(own)]))
        if changes := tangents[sum(own) :]:
            zeros = [jnp.zeros_like(weight) for weight in weights]
            terms.append(self.bind(*arrays, *replaced(zeros, moving[len(arrays) :], changes)))
        return self.bind(*operands), [
            sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)
        ]

    def transpose(self, cotangents: list[Any], operands: Sequence[Any]) -> list[Any]:
        arrays, weights, _ = self._parts(operands)
        if any(self.moving):  # a Hessian is symmetric
            mirrored = dataclasses.replace(self, moving=self.wanted, wanted=self.moving)
            return mirrored.bind(*arrays, *weights, *cotangents)
        push = _Forward(self.scheme, self.structure, self.members, self.wanted)
        results = push.bind(*arrays, *[cotangent[..., None] for cotangent in cotangents])
        return [block[..., 0] for block in results[-len(weights) :]]

    def _parts(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        first, second = len(self.moving), len(operands) - sum(self.moving)
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def _jvp_by(function: Any, operands: Sequence[Any], moving: Flags, tangents: list[Any]) -> Any:
    """`jax.jvp` by the operands that are `moving`."""
    return jax.jvp(
        lambda *values: function(*replaced(operands, moving, values)),
        chosen(operands, moving),
        tangents,
    )


@functools.lru_cache(maxsize=256)
def _body(call: _Call, types: tuple[Any, ...], _precision: Any) -> Any:
    """The loops as a jaxpr, which `xla.fits_one_kernel` can look into."""
    return jax.make_jaxpr(call.each(call.run))(*[jax.ShapeDtypeStruct(*pair) for pair in types])


@functools.lru_cache(maxsize=256)
def _eager(body: Any) -> Any:
    return jax.jit(jaxpr_as_fun(body))


def _inline(*operands: Any, call: _Call, body: Any) -> list[Any]:
    return jaxpr_as_fun(body)(*operands)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: _Call, body: Any) -> Any:
    moving = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    if any(call.structure.unflatten(moving[: len(call.moving)]).tables):
        # Rows that are alike may differ in their tangents.
        call = dataclasses.replace(call, scheme=dataclasses.replace(call.scheme, passes=False))
    return call.jvp(operands, moving, chosen(tangents, moving))


def _partial_eval(trace: Any, *tracers: Any, call: _Call, body: Any) -> list[Any]:
    """Reverse mode needs the states before the tangents are known."""
    results = trace.default_process_primitive(_primitive, tracers, {"call": call, "body": body})
    values = [trace.to_jaxpr_tracer(tracer).pval.get_known() for tracer in tracers]
    if (part := call.known_part([value is None for value in values])) is None:
        return results
    with set_current_trace(trace.parent_trace):
        known = part.bind(*values[: len(call.moving)])
    return [*known, *results[len(known) :]]


def _checkpointed(_policy: Any, unknown: Sequence[bool], ready: Sequence[bool], eqn: Any) -> Any:
    """The same split under `jax.checkpoint`, which integrates again on the way back."""
    saved = [v for v, done in zip(eqn.invars, ready, strict=True) if type(v) is Var and not done]
    known = None if any(unknown) else eqn
    if part := eqn.params["call"].known_part(unknown):
        operands, results = eqn.invars[: len(part.moving)], eqn.outvars[: len(eqn.outvars) // 2 + 1]
        params = part.params(operand.aval for operand in operands)
        known = eqn.replace(invars=operands, outvars=results, params=params)
    count = 0 if known is None else len(known.outvars)
    late = [i >= count for i in range(len(eqn.outvars))]
    return known, eqn, late, [True] * len(late), saved


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call, body: Any) -> list[Any]:
    found = call.transpose([ad.instantiate_zeros(part) for part in cotangents], operands)
    pairs = zip([None] * (len(operands) - len(found)) + list(found), operands, strict=True)
    return [part if ad.is_undefined_primal(operand) else None for part, operand in pairs]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: _Call, body: Any) -> Any:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    return call.batch(operands, axes, size)


_primitive = Primitive("integrate")
_primitive.multiple_results = True
_primitive.to_lojax = _inline  # type: ignore[method-assign]
_primitive.def_impl(lambda *operands, call, body: _eager(body)(*operands))
_primitive.def_abstract_eval(lambda *_, call, body: body.out_avals)
mlir.register_lowering(
    _primitive,
    mlir.lower_fun(
        lambda *operands, call, body: xla.in_own_kernel(body, *operands), multiple_results=True
    ),
)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
pe.custom_partial_eval_rules[_primitive] = _partial_eval
pe.partial_eval_jaxpr_custom_rules[_primitive] = _checkpointed
batching.primitive_batchers[_primitive] = _batch
