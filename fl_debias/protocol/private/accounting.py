"""What a release costs, in Rényi differential privacy. All the arithmetic is Opacus's.

A budget fixes its Rényi order before anything is spent. Costs then simply add, and the bound holds
even if each release is chosen in view of the earlier ones (Feldman and Zrnic, NeurIPS 2021).
"""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from types import ModuleType

from fl_debias.base.imports import import_extra

ORDERS = (1.25, 1.5, 1.75, 2, 2.5, *range(3, 64), *range(64, 256, 8), *range(256, 1025, 64))
LEAST_NOISE, MOST_NOISE = 0.1, 1e5


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    @cached_property
    def order(self) -> float:
        """The one at which Gaussian noise goes furthest."""
        return max(ORDERS, key=lambda order: self._allowance(order) / order)

    @cached_property
    def allowance(self) -> float:
        """What all the costs may add up to."""
        return self._allowance(self.order)

    def cost(self, noise: float, sampling: float = 1.0) -> float:
        """Of one sum over a Poisson sample. `noise` is in units of what a record can move it."""
        return _cost(noise, sampling, float(self.order))

    def noise_for(self, cost: float, sampling: float = 1.0) -> float:
        """The least, to four digits, so that every machine finds the same."""
        noise = _least(lambda noise: self.cost(noise, sampling) <= cost, LEAST_NOISE, MOST_NOISE)
        return float(f"{noise * 1.0005:.4g}")

    def epsilon_of(self, cost: float) -> float:
        return max(0.0, _epsilon(cost, self.order, self.delta)) if cost else 0.0

    def need_of(self, run: "Budget") -> float:
        """About what a whole run will cost here, since a cost grows with the order."""
        return run.allowance * self.order / run.order

    def largest_run(self, cost: float, delta: float) -> float:
        """The epsilon of the largest run that `cost` pays for."""
        return _least(lambda epsilon: self.need_of(Budget(epsilon, delta)) > cost, 1e-3, 1e3)

    def _allowance(self, order: float) -> float:
        return self.epsilon - _epsilon(0.0, order, self.delta)


@lru_cache(1024)
def _cost(noise: float, sampling: float, order: float) -> float:
    return float(_opacus().compute_rdp(q=sampling, noise_multiplier=noise, steps=1, orders=order))


@lru_cache(1024)
def _epsilon(cost: float, order: float, delta: float) -> float:
    with warnings.catch_warnings(action="ignore"):  # it would like more orders to choose from
        return float(_opacus().get_privacy_spent(orders=order, rdp=cost, delta=delta)[0])


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(20):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@cache
def _opacus() -> ModuleType:
    """Importing it would make the whole process log to the terminal."""
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        return import_extra("opacus.accountants.analysis.rdp", "privacy")
    finally:
        logging.root.removeHandler(guard)
