"""Odd functions as x P(x^2) / Q(x^2), which vectorises well. In float32 the relative error is below 4e-7."""

from typing import NamedTuple


class Rational(NamedTuple):
    limit: float  # From here on the function is 1 in float32.
    numerator: tuple[float, ...]  # Highest power first.
    denominator: tuple[float, ...]


# Iteratively reweighted least-squares fits of the relative error on [0, limit].
ERF = Rational(
    3.9,
    (2.06646608e-06, 0.000285063407, 0.00373839457, 0.0526682316, 0.189667939, 1.12837915),
    (3.82700099e-05, 0.00115738817, 0.0149143736, 0.11381942, 0.501421616, 1.0),
)
TANH = Rational(
    9.0,
    (1.33546082e-08, 2.06090405e-05, 0.00349558542, 0.133810233, 0.999999979),
    (7.77653551e-07, 0.000328563051, 0.0258769717, 0.467143389, 1.0),
)
