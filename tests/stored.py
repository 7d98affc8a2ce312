"""The functions that the stored examples of systems refer to by name."""

import jaxid


def lag(t, x, u, p):
    return p["a"] * u - p["k"] * x


def lag_step(k, x, u, p):
    return x + 0.1 * lag(k, x, u, p)


def first_order(p):
    return jaxid.StateSpace(A=p["pole"], B=p["gain"], C=1, Q=1e-3, R=p["R"], m0=0, dt=0.1)
