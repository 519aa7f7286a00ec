"""Plant a bias: decide which rows follow their label's value and which go against it."""

import numpy as np

from fl_debias.data.dataset import Array, Split


def plant(labels: Array, splits: Array, rho: float, rng: np.random.Generator) -> Array:
    """A bias value for each row, of as many values as there are classes.

    A share rho of each class's training rows gets the class's own value, and the rest is spread
    evenly over the others. Test rows are spread evenly over all of them.
    """
    classes = int(labels.max()) + 1
    values = labels.copy()
    for is_test, aligned in ((False, rho), (True, 1 / classes)):
        for label in range(classes):
            rows = rng.permutation(
                np.flatnonzero((labels == label) & ((splits == Split.TEST) == is_test))
            )
            conflicting = rows[: round(len(rows) * (1 - aligned))]
            others = rng.permutation(np.delete(np.arange(classes), label))
            values[conflicting] = np.resize(others, len(conflicting))
    return values
