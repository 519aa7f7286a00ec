import signal
import subprocess

import numpy as np
import pytest

from fl_debias import RunError
from fl_debias.report.embedding import embedding


def test_each_rows_point_lies_next_to_one_of_its_own_cluster():
    clusters = np.arange(60) % 3
    features = np.random.default_rng(0).normal(size=(60, 5)) + 20 * np.eye(5)[clusters]
    with embedding(features.astype(np.float32)) as wait:
        points = np.array(wait())
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.diag([np.inf] * 60)
    assert points.shape == (60, 2)
    assert (clusters[distances.argmin(1)] == clusters).all()


def test_equal_features_share_one_point():
    with embedding(np.ones((12, 4))) as wait:
        assert wait() == [[0, 0]] * 12


def test_a_failure_names_its_cause():
    with embedding(np.full((12, 4), np.nan)) as wait, pytest.raises(RunError, match="contains NaN"):
        wait()


def test_a_run_that_fails_meanwhile_leaves_no_process(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[0]
    )
    with pytest.raises(ZeroDivisionError), embedding(np.eye(12)):
        raise ZeroDivisionError
    assert started[0].returncode == -signal.SIGKILL
