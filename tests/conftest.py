import gzip
import struct

import numpy as np
import pytest
import torch
from hypothesis import settings
from sklearn.datasets import load_digits

from tests.support.runs import QUICK, run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Default folders land in the test's own, and nothing is fetched from a model hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _undrawn(request, monkeypatch):
    """Rendering takes half of a small run. The report's tests and the shared runs still do it."""
    if "report" not in request.node.nodeid:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A small finished run. Copy it before changing it."""
    return run(tmp_path_factory.mktemp("finished") / "run", *QUICK, "analysis=true")


def write_idx(path, array, zipped=False):
    content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if zipped else content)


@pytest.fixture(scope="session")
def mnist_folder(tmp_path_factory):
    """scikit-learn's digits, enlarged, in MNIST's four files: 500 to train and 100 to test."""
    folder, digits = tmp_path_factory.mktemp("mnist"), load_digits()
    images = np.pad((digits.images * 15).repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2)))
    for name, rows in (("train", slice(500)), ("t10k", slice(500, 600))):
        write_idx(
            folder / f"{name}-images-idx3-ubyte.gz", images[rows].astype(np.uint8), zipped=True
        )
        write_idx(folder / f"{name}-labels-idx1-ubyte", digits.target[rows].astype(np.uint8))
    return folder
