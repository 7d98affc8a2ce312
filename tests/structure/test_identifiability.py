import inspect
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from jax.scipy import special

import jaxid
from tests.known_structures import CASES, Case

T = np.linspace(0, 4, 21)
DRIVEN = T, 1.5 + np.sin(T)
AMPLE = 60  # seconds, so that a verdict does not depend on the load of the machine
LETTERS = {"global": "G", "local": "L", "at_least_local": "A", "nonidentifiable": "N"}


def analysed(model, p, x=None, **options):
    return jaxid.identifiability(model, p, x, **{"time_limit": AMPLE} | options)


def letters(result):
    return "".join(LETTERS[word] for word in result.verdict.values())


def ones(names):
    return dict.fromkeys(names.split(), 1.0)


def curve(formula, x=T, **values):
    """A problem from a function of x and of named parameters."""
    names = list(inspect.signature(formula).parameters)[1:]
    return lambda p, x: formula(x, *p.values()), dict.fromkeys(names, 1.0) | values, x


def same_formulas(found, expected):
    def parsed(texts):
        names = {name: sympy.Symbol(name) for name in ("alpha", "gamma")}
        return {sympy.expand(sympy.sympify(text, names)) for text in texts}

    return parsed(expected) <= parsed(found)


def compartments(t, x, u, p):
    return [-(p["p1"] + p["p2"]) * x[0] + p["p3"] * x[1] + u, p["p1"] * x[0] - p["p3"] * x[1]]


def second(t, x, u, p):
    return x[1]


@pytest.mark.parametrize("name", [name for name in CASES if name != "cholera"])
def test_published_verdicts(name):
    case = CASES[name]
    result = analysed(*case.problem())
    assert {name: result.verdict[name] for name in case.expected} == case.expected
    assert (result.rank, result.method) == (case.rank, "exact")


def test_what_time_leaves_open_is_at_least_local():
    before = threading.active_count()
    result = analysed(*CASES["cholera"].problem(), time_limit=0.2)
    assert set(result.verdict.values()) <= {"global", "at_least_local"}
    assert result.rank == 11
    assert threading.active_count() == before
    assert letters(analysed(*CASES["chain"].problem(), time_limit=0)) == "ANNAN"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lag", ["b*c"]),
        ("two compartments", ["a01*a12", "a01 + a12 + a21"]),
        ("two leaks", ["k1 + k2", "k3 + k4", "k2*k3"]),
        ("predator", ["b*x2_0"]),
    ],
)
def test_published_combinations_and_what_to_fix(name, expected):
    model, p, x = CASES[name].problem()
    result = analysed(model, p, x)
    assert same_formulas(result.combinations, expected)
    assert len(result.fix) == len(p) - CASES[name].rank
    assert all(analysed(model, p, x, fixed=result.fix).identifiable.values())


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda i, p: p * i, "G"),
        (lambda i, p: jnp.cos(p) * i, "L"),
        (lambda i, p1, p2: p1 * p2 + 0 * i, "NN"),
        (lambda x, V, K: V * x / (K + x), "GG"),
        (lambda t, a, k, c: a * jnp.exp(-k * t) + c, "GGG"),
        (lambda t, a, b, k: a * jnp.exp(b - k * t), "NNG"),
        (lambda t, a, k, b, m: a * jnp.exp(-k * t) + b * jnp.exp(-m * t), "LLLL"),
        (lambda t, a, m, s: a * jnp.exp(-((t - m) ** 2) / (2 * s**2)), "GGL"),
        (lambda t, a, k, m: a * jax.nn.sigmoid(k * (t - m)), "GGG"),
        (lambda x, V, K, n: V * x**n / (K**n + x**n), "GGG"),
        (lambda t, a, w, phase: a * jnp.sin(w * t + phase), "LLL"),
        (lambda x, a, b, c: jnp.log(a * x) + b + c * x, "NNG"),
        (lambda x, a, m, s: a * special.erf((x - m) / s), "LGL"),
        (lambda x, a, b: jnp.sqrt(a * x + b), "GG"),
        (lambda x, phase: jnp.sin(x + phase), "L"),
        # Constants mean what they were written for, and a term counts however small it is.
        (lambda x, a, b: (a + b / 3) * x + (3 * a + b) * x**2, "NN"),
        (lambda x, a, b: a * jnp.sin(x + np.pi / 4) + b * (jnp.sin(x) + jnp.cos(x)), "NN"),
        (lambda x, a, b: a * x + b * (x + 1e-30 * x**2), "GG"),
        (lambda x, a, b: a * jnp.exp(x) + b * (jnp.exp(x) + 1e-30 * x), "GG"),
    ],
)
def test_curves(formula, expected):
    result = analysed(*curve(formula))
    assert letters(result) == expected
    assert result.method != "numerical"


@pytest.mark.parametrize("s", [T, 1j * T, 2.0])
def test_only_the_ratios_of_a_lag_are_identifiable(s):
    result = analysed(*curve(lambda s, p1, p2, p3: p1 / (p2 + p3 * s), s))
    assert letters(result) == "NNN"
    assert same_formulas(result.combinations, ["p1/p2", "p1/p3"])


@pytest.mark.parametrize("values", [(0, 0, 0), (1, 1, 1), (-3e8, 2e-9, 5)])
def test_verdicts_do_not_depend_on_the_values(values):
    p = dict(zip(("p1", "p2", "p3"), values, strict=True))
    assert letters(analysed(jaxid.ode(compartments, [0, 0], second), p, DRIVEN)) == "GLL"
    arrhenius = lambda p, T: p["p1"] * p["p2"] * jnp.exp(-p["p3"] / (8.314 * T))  # noqa: E731
    assert letters(analysed(arrhenius, p, 300 + T)) == "NNG"


def test_equivalent_sets_give_the_same_output():
    p = {"p1": 1.0, "p2": 2.0, "p3": 3.0}
    result = analysed(jaxid.ode(compartments, [0, 0], second), p, DRIVEN)
    assert result.symmetries == ({"p2": "p3", "p3": "p2"},)
    assert result.equivalents == ({"p1": 1.0, "p2": 3.0, "p3": 2.0},)

    model, p, t = CASES["seir"].problem()  # one of its changes has no simple formula
    p = dict(zip(p, [1.7, 0.6, 0.3, 2.0, 1.5, 0.2, 0.1], strict=True))
    (other,) = analysed(model, p, t).equivalents
    assert (other["nu"], other["a"]) == pytest.approx((0.3, 0.6))
    np.testing.assert_allclose(model(other, t), model(p, t), rtol=1e-7)


def test_every_permutation_of_three_compartments_is_listed():
    assert len(analysed(*CASES["bilirubin"].problem()).symmetries) == 5


def test_tclab_determines_only_the_loss_to_the_room():
    def heater(t, T, u, p):
        exchange = p["Ub"] * (T[0] - T[1])
        return [(p["Ua"] * (21.3 - T[0]) - exchange + 0.032 * u) / p["CH"], exchange / p["CS"]]

    result = analysed(jaxid.ode(heater, [21.3, 21.3], second), ones("Ua Ub CH CS"), DRIVEN)
    assert letters(result) == "GNNN"
    assert same_formulas(result.combinations, ["Ub/(CH*CS)", "CH + CS + CS*Ua/Ub"])


@pytest.mark.parametrize("root", [jnp.sqrt, jaxid.safe_sqrt, lambda h: jnp.maximum(h, 1e-9) ** 0.5])
def test_four_tanks(root):
    def tanks(t, h, u, p):
        out, pumps = p["a"] * root(2 * 981 * h), p["k"] * u
        inflow = jnp.concatenate([p["g"] * pumps + out[2:], ((1 - p["g"]) * pumps)[::-1]])
        return (inflow - out) / p["A"]

    model = jaxid.ode(tanks, [12.4, 12.7, 1.8, 1.4], lambda t, h, u, p: 0.5 * h[:2])
    p = {"a": np.full(4, 0.07), "A": np.full(4, 30.0), "k": np.full(2, 3.3), "g": np.full(2, 0.7)}
    x = T, np.column_stack([T, T])
    # The equations of each pair of tanks, one above the other, have five coefficients.
    result = analysed(model, p, x, time_limit=0)
    assert (result.method, result.rank, letters(result)) == ("high_precision", 10, "N" * 12)
    assert all(analysed(model, p, x, fixed="A", time_limit=0).identifiable.values())


@pytest.mark.parametrize(
    ("model", "names", "x", "expected"),
    [
        (  # from rest, the second term first shows in the twentieth derivative
            jaxid.ode(lambda t, x, u, p: u, 0, lambda t, x, u, p: p["a"] * x + p["b"] * x**20),
            "a b",
            DRIVEN,
            "GG",
        ),
        (  # a start in equilibrium shows nothing
            jaxid.ode(lambda t, x, u, p: p["r"] * x * (1 - x / p["K"]), lambda p: p["K"]),
            "r K",
            T,
            "NG",
        ),
        (
            jaxid.ode(lambda t, x, u, p: -p["a"] * jnp.exp(-p["b"] * t) * x, lambda p: p["c"]),
            "a b c",
            T,
            "GGG",
        ),
        (
            jaxid.ode(lambda t, x, u, p: p["b"] * u - p["k"] * jaxid.safe_power(x, p["n"]), 2.0),
            "b k n",
            DRIVEN,
            "GGG",
        ),
        (  # absorption and elimination can change places
            jaxid.ode(
                lambda t, x, u, p: {
                    "gut": -p["ka"] * x["gut"],
                    "body": p["ka"] * x["gut"] - p["CL"] / p["V"] * x["body"],
                },
                {"gut": 0.0, "body": 0.0},
                lambda t, x, u, p: x["body"] / (p["V"] * p["weight"]),
            ),
            "ka CL V",
            jaxid.Experiment(T, doses=[(1, {"gut": 100.0})], constants={"weight": 70.0}),
            "LGL",
        ),
        (
            jaxid.discrete(
                lambda k, s, u, p: p["a"] * s + p["b"] * u, 0, lambda k, s, u, p: p["c"] * s
            ),
            "a b c",
            DRIVEN,
            "GNN",
        ),
        (
            jaxid.discrete(lambda k, s, u, p: p["r"] * s * (1 - s / p["K"] ** 2), lambda p: p["s"]),
            "r K s",
            T,
            "GLG",
        ),
        (
            jaxid.discrete(
                lambda k, s, u, p: s * jnp.exp(p["r"] * (1 - s / p["K"])), lambda p: p["s"]
            ),
            "r K s",
            T,
            "GGG",
        ),
        (  # a sine at half the sampling rate is never seen
            jaxid.discrete(lambda k, s, u, p: s / 2 + p["a"] * jnp.sin(np.pi * k) + p["b"], 1.0),
            "a b",
            T,
            "NG",
        ),
    ],
)
def test_dynamic_models(model, names, x, expected):
    result = analysed(model, ones(names), x)
    assert (letters(result), result.method == "numerical") == (expected, False)


@pytest.mark.parametrize("spring", [lambda x: x, jnp.sin])
def test_a_sign_that_shows_late_is_no_second_solution(spring):
    model = jaxid.ode(lambda t, x, u, p: u - p**2 * spring(x) - p * x**7, 0.0)
    assert analysed(model, 1.0, DRIVEN).verdict["p"] in ("global", "at_least_local")


def pendulum(x, v, g, c):
    return [v, -g * jnp.sin(x) - c * v], [x]


def test_a_function_is_known_once_its_argument_is():
    assert letters(analysed(*Case(pendulum, 2, 4).problem())) == "GGGG"


def test_algebra_counts_the_solutions_of_an_epidemic_in_a_large_population():
    def seir(S, E, I, R0, latent, ill):  # noqa: E741
        new = R0 / ill * S * I / 1e6
        return [-new, new - E / latent, E / latent - I / ill], [I]

    result = analysed(*Case(seir, 3, 6).problem())  # the two durations can change places
    assert letters(result) == "LLLLLG"
    assert "2 solutions" in result.notes[1]


def test_state_space_models_and_their_noise():
    def flow(p):
        A = [[-p["p1"] - p["p2"], p["p3"]], [p["p1"], -p["p3"]]]
        return jaxid.StateSpace(A=A, B=[1, 0], C=[0, 1], dt=None)

    def noisy(p):
        return jaxid.StateSpace(A=p["a"], C=p["c"], Q=p["q"], R=p["r"], P0="stationary", dt=1)

    assert letters(analysed(flow, ones("p1 p2 p3"))) == "GLL"
    result = analysed(noisy, ones("a c q r") | {"a": 0.5})
    assert (letters(result), result.combinations) == ("GNNG", ("c**2*q",))
    sampled = analysed(
        lambda p: noisy(p | {"a": special.gammaln(p["a"])}), ones("c q r") | {"a": 3}
    )
    assert (letters(sampled), sampled.method) == ("NNAA", "numerical")


def test_parameters_may_enter_through_their_logarithms():
    def trend(p):
        Q, R = jnp.exp(p[:2]), jnp.exp(p[2])
        return jaxid.StateSpace(A=[[1, 1], [0, 1]], C=[1, 0], Q=Q, R=R, dt=1)

    def rate(t, x, u, p):
        return compartments(t, x, u, {name: jnp.exp(value) for name, value in p.items()})

    assert letters(analysed(trend, np.zeros(3))) == "GGG"
    assert letters(analysed(jaxid.ode(rate, [0, 0], second), ones("p1 p2 p3"), DRIVEN)) == "GLL"


def test_the_coordinates_of_an_image_may_be_stacked():
    def spot(p, grid):
        return p["a"] * jnp.exp(-((grid[0] - p["x"]) ** 2 + (grid[1] - p["y"]) ** 2) / p["s"] ** 2)

    assert letters(analysed(spot, ones("a x y s"), np.indices((48, 64)))) == "GGGL"


def test_the_lags_of_a_process_model_can_change_places():
    result = analysed(jaxid.process_model("P2DZ"), ones("Kp Tp1 Tp2 Tz Td"), DRIVEN)
    assert (letters(result), result.symmetries) == ("GLLGG", ({"Tp1": "Tp2", "Tp2": "Tp1"},))


def test_indices_and_tied_columns_in_x_are_taken_as_given():
    groups = lambda p, x: p["mean"][x[1]] + p["offset"] + p["slope"] * x[0]  # noqa: E731
    p = {"mean": np.ones(3), "offset": 1.0, "slope": 1.0}
    assert letters(analysed(groups, p, (T, np.arange(21) % 3))) == "NNNNG"
    X = np.random.default_rng(0).normal(size=(30, 3))
    assert letters(analysed(lambda p, X: X @ p, np.ones(3), X)) == "GGG"
    X[:, 2] = 0.7 * X[:, 1] / np.pi
    assert letters(analysed(lambda p, X: X @ p, np.ones(3), X))[1:] == "NN"


def test_a_model_need_not_be_pointwise():
    shares = lambda x, a, k: a * (k + x) / jnp.sum(a * (k + x))  # noqa: E731
    assert letters(analysed(*curve(shares))) == "NG"
    halves = lambda x, a, b: jnp.where(jnp.arange(len(x)) < 10, a, b) * x  # noqa: E731
    assert letters(analysed(*curve(halves))) == "GG"


@pytest.mark.parametrize(
    ("formula", "expected", "cause"),
    [
        (lambda x, a, b, c: a * b * special.gammaln(x + c), "NNA", "lgamma"),
        (lambda x, a, b, c: a * x + b * jnp.maximum(x - c, 0), "AAA", "branch"),
        # No branch is reached at the given x, and a jump has no derivative by its position.
        (lambda x, a, b, c: a * x + b * jnp.maximum(x - 20 * c, 0), "AAA", "branch"),
        (lambda x, a, b, c: jnp.where(x < c, a, b), "AAA", "branch"),
        (lambda x, a, b, c: jnp.where(x < b + c, a, 0), "ANN", "branch"),
    ],
)
def test_other_operations_get_the_numerical_test(formula, expected, cause):
    result = analysed(*curve(formula))
    assert (letters(result), result.method) == (expected, "numerical")
    assert "numerical" in str(result)
    assert cause in result.notes[0]


def test_a_branch_that_only_looks_like_a_guard_is_kept():
    def formula(x, a, c):  # only the other side tells a from c
        return jnp.where(x > 2, a + jnp.sqrt(jnp.where(x > 2, x - 2, 1)), 0) + c

    assert letters(analysed(*curve(formula))) == "GG"


def test_a_tank_that_starts_empty_gets_the_numerical_test():
    rate = lambda t, h, u, p: p["b"] * u - p["k"] * jaxid.safe_sqrt(h)  # noqa: E731
    model = jaxid.ode(rate, 0.0, lambda t, h, u, p: p["c"] * h + p["d"], solver="nonstiff")
    result = analysed(model, ones("b k c d"), DRIVEN)
    assert (letters(result), result.method, result.fix) == ("NNNA", "numerical", ("c",))


def test_the_time_of_a_switch_and_a_distant_limit_are_identifiable():
    def rate(t, x, u, p):
        lagged = jnp.where(t > p["lag"], p["a"] * jnp.exp(p["lag"] - t), 0)
        return lagged + jnp.minimum(u, 50 * p["limit"]) - p["b"] * p["c"] * x

    model = jaxid.ode(rate, 0.0, solver="nonstiff")
    few = [0, 4], [1, 1]  # samples, which do not count either
    assert letters(analysed(model, ones("lag a limit b c"), few)) == "AAANN"


def test_it_runs_in_a_thread_and_sees_a_changed_closure():
    power, found = [1], []
    model = lambda p, x: p["a"] ** power[0] * x  # noqa: E731
    for power[0] in (1, 2):
        thread = threading.Thread(target=lambda: found.append(analysed(model, ones("a"), T)))
        thread.start()
        thread.join()
    assert list(map(letters, found)) == ["G", "L"]


def test_the_result_pickles_and_escapes_names():
    result = analysed(lambda p, x: p["<b>"] * p["E"] * x, ones("<b> E"), T)
    result = pickle.loads(pickle.dumps(result))
    assert result.combinations == ("<b>*E",)
    assert "<b>" not in result._repr_html_()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="time_limit"):
        analysed(*curve(lambda x, a: a * x), time_limit=-1)
    with pytest.raises(TypeError, match="must return a StateSpace"):
        analysed(lambda p: p, 1.0)
    with pytest.raises(TypeError, match="to NumPy or SciPy"):
        analysed(*curve(lambda x, a: np.exp(a * x)))
    with pytest.raises(ValueError, match="not finite"):
        analysed(*curve(lambda x, a: jnp.log(-1 - a**2) * x))
