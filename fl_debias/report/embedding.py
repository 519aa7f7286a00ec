"""t-SNE in a process of its own, where scikit-learn loads and runs while the run goes on."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from fl_debias.base.errors import RunError

Points = list[list[float]]


@contextmanager
def embedding(features: NDArray[np.floating]) -> Iterator[Callable[[], Points]]:
    """Start on a point in the plane for each row, and give a function that waits for them."""
    with tempfile.TemporaryFile() as given:
        np.save(given, features)
        given.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # With more threads, the points would depend on how many cores there are.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )

    def wait() -> Points:
        points, complaint = process.communicate()
        if process.returncode:
            cause = complaint.decode(errors="replace")
            raise RunError(f"t-SNE ended with status {process.returncode}.\n{cause}")
        return list(json.loads(points))

    with process:
        try:
            yield wait
        finally:
            process.kill()


def _embed(features: NDArray[np.floating]) -> NDArray[np.floating]:
    from sklearn.manifold import TSNE

    if features.shape[1] < 2 or np.ptp(features, axis=0).max() == 0:
        return np.zeros((len(features), 2))
    tsne = TSNE(perplexity=min(30, len(features) / 3), max_iter=500, random_state=0)
    return np.asarray(tsne.fit_transform(features), float)


if __name__ == "__main__":
    json.dump(_embed(np.load(sys.stdin.buffer)).round(2).tolist(), sys.stdout)
