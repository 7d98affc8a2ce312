"""The machinery, against JAX and SymPy, on seeded random problems."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import sympy
from jax import lax
from jax.scipy import special

import jaxid
from jaxid.base import xla
from jaxid.structure.algebra import polynomials
from jaxid.structure.algebra.deadline import Deadline
from jaxid.structure.algebra.evaluation import Evaluation, Floats
from jaxid.structure.algebra.expression import PRIME, Node, constant, symbols
from jaxid.structure.algebra.groebner import Ideal
from jaxid.structure.algebra.interpreter import interpret
from jaxid.structure.algebra.numbers import Digits
from jaxid.structure.behaviour.kinds import System

MATRIX = np.array([[2.0, 0.0, 1.0], [0.5, 3.0, 0.0], [1.0, 1.0, 4.0]])
FUNCTIONS = [
    jnp.exp, jnp.expm1, jnp.exp2, jnp.log, jnp.log1p, jnp.log10, jnp.sqrt, lax.rsqrt, jnp.sin,
    jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh, jnp.arcsinh,
    jnp.log2, jnp.arctanh, jax.nn.sigmoid, special.erf, special.erfc, jnp.square, jaxid.safe_sqrt,
]  # fmt: skip


def programs(x):
    z = jnp.exp(1j * x) / (1 + 2j * x[0])
    return [
        *(function(x) for function in FUNCTIONS),
        *(jnp.arccosh(1 + x), x**-3, x**1.5, x**0.3, x ** x[0], 2.0**x, z.imag, jnp.abs(z)),
        *(x[::-1], x[np.array([2, 0, 0])], jnp.roll(x, 1), jnp.pad(x, 1), jnp.tile(x, 2)),
        *(x.at[1].set(x[0]), x.at[np.array([0, 0, 2])].add(x), jnp.diag(x), *jnp.split(x, [1])),
        *(jnp.cumsum(x), jnp.cumprod(x), jnp.prod(x), jnp.outer(x, x).T.mean(0), MATRIX @ x),
        jnp.einsum("bij,bj->ib", jnp.stack([MATRIX, jnp.outer(x, x)]), jnp.stack([x, x**2])),
        *(jnp.linalg.solve(MATRIX * x, x**2), jnp.linalg.norm(x), jnp.polyval(x, x[0])),
        *lax.scan(lambda c, a: (c * a + x[0], c), x[1], x, reverse=True),
        jax.jit(lambda a: jnp.where(np.array([True, False, True]), a, jnp.arange(3)))(x),
    ]


def test_the_interpreter_and_its_derivatives_agree_with_jax():
    x = np.array([0.3, 0.55, 0.8])
    with xla.precision():
        found = np.concatenate([a.ravel() for a in interpret(programs, symbols("x", (3,)))])
        joined = lambda x: jnp.concatenate([a.ravel() for a in programs(x)])  # noqa: E731
        expected = jax.jit(lambda x: jax.jvp(joined, (x,), (jnp.ones(3),)))(x)
    for arithmetic in Floats(), Digits(40):
        seeds = {("x", i): 1 for i in range(3)}
        run = Evaluation(arithmetic, lambda n, a=arithmetic: a.number(Fraction(x[n[1]])), seeds)
        np.testing.assert_allclose(np.array(run.values(found), float), expected[0], rtol=1e-12)
        slopes = np.array([slope or 0 for slope in run.slopes(found)], float)
        np.testing.assert_allclose(slopes, expected[1], rtol=1e-11, atol=1e-15)


def test_constants_are_read_as_they_were_meant():
    written = 0.1 + 0.2, 1 / 3, 0.032 / 4.18, 6.022e23, float(np.float32(0.07))
    meant = "3/10", "1/3", "8/1045", "6.022e23", "0.07"
    assert list(map(constant, written)) == list(map(Fraction, meant))
    assert all(isinstance(constant(value), Node) for value in (np.pi, 2**0.5, 1e-7 * np.e))


def test_taylor_coefficients_agree_with_mpmath():
    with xla.precision():
        rate, output = interpret(
            lambda x: [1 + x**2, jnp.log(1 + jnp.sin(x) / jnp.sqrt(2 + x))], symbols("x", ())
        )
    system = System(
        unknowns={},
        inputs={},
        scope="",
        outputs=[output[()]],
        rates={("x", 0): rate[()]},
        initial={("x", 0): Fraction(0)},
    )
    found = Evaluation(Floats(), None).values(
        itertools.chain(*itertools.islice(system.batches(), 7))
    )
    expected = mp.taylor(lambda t: mp.log(1 + mp.sin(mp.tan(t)) / mp.sqrt(2 + mp.tan(t))), 0, 6)
    np.testing.assert_allclose(found, np.array(expected, float), atol=1e-13)


@pytest.mark.parametrize("seed", range(12))
def test_groebner_bases_agree_with_sympy(seed):
    random, names = np.random.default_rng(seed), sympy.symbols("x y z")
    systems = [
        {tuple(map(int, random.integers(3, size=3))): int(random.integers(1, 9)) for _ in range(3)}
        for _ in range(3)
    ]

    def packed(terms):
        return {polynomials.monomial_of(k): int(value) % PRIME for k, value in terms.items()}

    forever, ideal = Deadline(np.inf), Ideal()
    ideal.extend(map(packed, systems), forever)
    polys = [sympy.Poly.from_dict(terms, names).as_expr() for terms in systems]
    expected = sympy.groebner(polys, *names, order="grevlex", modulus=PRIME)
    for powers in itertools.product((0, 3), repeat=3):
        term = sympy.Poly.from_dict({powers: 1}, names).as_expr()
        remainder = sympy.Poly(expected.reduce(term)[1], *names).as_dict()
        assert ideal.remainder(packed({powers: 1}), forever) == packed(remainder)


@pytest.mark.parametrize("seed", range(12))
def test_random_compartment_models_agree_with_sympy(seed):
    """SymPy solves for equal Markov parameters, at a point where the rates are distinct primes."""
    random = np.random.default_rng(seed)
    pairs = [
        (1, 0),
        (2, 1),
        *[[(0, 1), (1, 2), (0, 2), (0, 0), (1, 1), (2, 2)][i] for i in random.choice(6, 2, False)],
    ]
    observed, flows = int(random.integers(3)), np.zeros((4, 3, 3), int)
    for flow, (to, source) in zip(flows, pairs, strict=True):
        flow[to, source], flow[source, source] = 1, -1  # a flow to itself is a leak

    def rate(t, x, u, p):
        return jnp.tensordot(p, flows, 1) @ x + jnp.array([u, 0, 0])

    model = jaxid.ode(rate, np.zeros(3), lambda t, x, u, p: x[observed])
    found = jaxid.identifiability(model, np.ones(4), ([0, 1], [0, 1]), time_limit=60)

    k = sympy.symbols("k:4")
    A = sum(
        (rate * sympy.Matrix(flow) for rate, flow in zip(k, flows, strict=True)), sympy.zeros(3)
    )
    markov = [sympy.expand((A**n)[observed, 0]) for n in range(1, 6)]
    truth = dict(zip(k, (3, 17, 43, 101), strict=True))
    equations = [m - m.subs(truth) for m in markov]
    for name, unknown in zip(found.verdict, k, strict=True):
        others = [other for other in k if other != unknown]
        last = sympy.groebner(equations, *others, unknown, order="grevlex")
        last = sympy.groebner(last.exprs, *others, unknown, order="lex").exprs[-1]
        alone = last.free_symbols == {unknown}
        count = sympy.degree(sympy.sqf_part(last), unknown) if alone else 0
        assert found.verdict[name] == {0: "nonidentifiable", 1: "global"}.get(count, "local")
