import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxid
from jaxid import check_gradient

P = {"k": 0.7, "a": 2.0}
T = np.linspace(0, 3, 400)


def curve(p, xp=jnp):
    return p["a"] * xp.exp(-p["k"] * T)


def cost(p, xp=jnp):
    return xp.sum((curve(p, xp) - 1) ** 2)


def jacobian(p):
    return {"a": curve(p, np) / p["a"], "k": -T * curve(p, np)}


def gradient(p):
    return {name: 2 * (curve(p, np) - 1) @ column for name, column in jacobian(p).items()}


def test_a_right_gradient_passes_in_either_form():
    check = check_gradient(cost, P, reference=gradient)
    assert check and check.verdict == "pass" and not check.skipped
    exact = [gradient(P)["k"], gradient(P)["a"]]
    for found in check.derivatives.values():
        assert_allclose(found, exact, rtol=1e-9)
    assert check_gradient(cost, P, reference=exact)
    assert check_gradient(cost, P, reference=exact[::-1]).failed == ("k", "a")


def test_another_point_compiles_nothing_and_a_list_may_be_a_vector(no_compilation):
    assert check_gradient(cost, P)
    with no_compilation():
        assert check_gradient(lambda p: cost(p), P | {"k": 0.2})
        jaxid.gradients.finite_difference(cost, P)
    assert_allclose(jaxid.gradients.finite_difference(lambda p: np.sum(p**2), [1, 2]), [2, 4])


@pytest.mark.parametrize("factor", [1.01, 1.0001, -1, 0, np.nan])
def test_a_wrong_gradient_fails_and_is_named(factor):
    check = check_gradient(cost, P, reference=gradient(P) | {"a": factor * gradient(P)["a"]})
    assert not check and check.verdict == "fail" and check.failed == ("a",)
    assert check.parameters["a"].wrong == ("reference",)
    assert "by a is wrong" in check.message


def test_a_wrong_custom_rule_fails_and_forward_mode_is_skipped():
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, g: (2.02 * x * g,))
    check = check_gradient(lambda p: square(p["k"]) + p["a"], P)
    assert check.failed == ("k",) and list(check.skipped) == ["forward"]
    assert "skipped" in repr(check)


@pytest.mark.parametrize(
    ("f", "at"),
    [
        (jnp.abs, 0.0),
        (lambda x: jnp.maximum(x, 1) + x, 1.0),
        (lambda x: jnp.where(x < 2, 0, 1) + x, 2.0),
        (jnp.sqrt, 0.0),
        (lambda x: x + 0.01 * jnp.sin(1e18 * x), 1.0),
    ],
)
def test_a_function_that_is_not_smooth_cannot_be_told(f, at):
    check = check_gradient(f, at)
    assert not check and check.verdict == "cannot tell"


HARD = {
    "a minimum": (lambda x: (x - 3) ** 2 + 5, lambda x: 2 * (x - 3), 3.0),
    "an inflection": (lambda x: x**3, lambda x: 3 * x**2, 0.0),
    "no effect": (lambda x: 4.0 + 0 * x, lambda x: 0.0, 1.0),
    "tiny": (lambda x: np.exp(1e11 * x), lambda x: 1e11 * np.exp(1e11 * x), 1e-11),
    "tiny, at zero": (lambda x: np.exp(1e11 * x), lambda x: 1e11, 0.0),
    "nearly zero": (np.exp, np.exp, 1e-17),
    "huge": (np.log, lambda x: 1 / x, 1e12),
    "a date": (lambda x: np.exp(-((x - 1.7e9) ** 2)), lambda x: -np.exp(-0.25), 1.7e9 + 0.5),
    "near an edge": (np.log, lambda x: 1 / x, 1e-7),
    "near a kink": (abs, np.sign, 1e-6),
    "a large offset": (lambda x: 1e6 + np.sin(x), np.cos, 1.0),
}


@pytest.mark.parametrize("case", HARD)
def test_any_scale_is_judged_right(case):
    f, slope, at = HARD[case]

    def plain(x):
        return f(float(x))

    assert check_gradient(plain, at, reference=slope)
    assert check_gradient(plain, at, reference=1.01 * slope(at) or 1e-3).verdict == "fail"


def test_rounding_and_noise_never_fail_a_right_derivative():
    rng = np.random.default_rng(0)
    for at, size in zip(rng.uniform(0.2, 3, 60), 10 ** rng.uniform(-14, -2, 60), strict=True):
        noisy = (
            lambda x: np.sin(np.float32(x)),
            lambda x, size=size: np.sin(float(x)) + size * rng.normal(),
            lambda x, size=size: np.round(np.sin(float(x)) / (size / 1e4)) * (size / 1e4),
        )
        for f in noisy:
            assert check_gradient(f, at, reference=np.cos).verdict != "fail", (at, size)


def test_each_result_of_a_jacobian_is_judged_on_its_own_scale():
    assert check_gradient(curve, P, reference=jacobian).kind == "Jacobian"
    assert check_gradient(curve, P, reference=np.stack([jacobian(P)[n] for n in P], axis=1))
    wrong = jacobian(P)
    wrong["k"][1] *= 1.01
    assert check_gradient(curve, P, reference=wrong).failed == ("k",)
    assert check_gradient(
        lambda x: jnp.exp(1j * x * T[:3]), 1.0, reference=1j * T[:3] * np.exp(1j * T[:3])
    )


def test_a_hessian_is_checked():
    def f(p):
        return p["y"] ** 3 * jnp.sum(p["x"] ** 2)

    p = {"y": 2.0, "x": np.array([1.0, 3.0])}
    exact = np.array([[120.0, 24, 72], [24, 16, 0], [72, 0, 16]])
    check = check_gradient(f, p, order=2, reference=exact)
    assert check and check.kind == "Hessian"
    assert check_gradient(f, p, order=2, reference=jax.jit(jax.hessian(f)))
    exact[2, 2] = 16.1
    assert check_gradient(f, p, order=2, reference=exact).failed == ("x[1]",)


def test_the_result_shows_and_pickles():
    check = pickle.loads(pickle.dumps(check_gradient(lambda p: p["<b>"] ** 2, {"<b>": 1.0})))
    assert "&lt;b&gt;" in check._repr_html_() and "<b>" in repr(check)
    (panel,) = check.plot().axes
    assert panel.get_xscale() == "log" and len(panel.lines) == 2


@pytest.mark.parametrize(
    ("f", "options", "text"),
    [
        (lambda p: cost(p, np), {}, "no reference"),
        (cost, {"reference": [1.0]}, r"shape \(2,\)"),
        (cost, {"reference": {"k": 1.0, "b": 1.0}}, "'b'"),
        (curve, {"order": 2}, "scalar"),
        (lambda p: jnp.log(-p["k"]), {}, "not finite"),
    ],
)
def test_bad_input_is_refused(f, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        jaxid.check_gradient(f, P, **options)
