import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fl_debias.base.errors import UserError
from fl_debias.data.partition.deal import deal
from fl_debias.data.partition.file import read_partition
from fl_debias.data.settings import DataSettings, PartitionSettings
from fl_debias.data.sources import simulate
from fl_debias.data.tables.rules import Rules

LABELS = np.arange(2000) % 10
TRAIN = np.zeros(2000, int)


def table(clients, **settings):
    owners = deal(LABELS, TRAIN, clients, PartitionSettings(**settings), np.random.default_rng(0))
    return np.bincount(owners.codes * 10 + LABELS, minlength=clients * 10).reshape(clients, 10)


@given(
    st.sampled_from(["iid", "dirichlet", "pathological"]), st.integers(5, 20), st.integers(0, 99)
)
def test_every_row_has_one_client_and_one_split(kind, clients, seed):
    shards = simulate(DataSettings(), PartitionSettings(kind=kind), clients, seed).values()
    rows = np.concatenate([part for s in shards for part in (s.train, s.validation, s.test)])
    assert len(shards) == clients
    assert sorted(rows) == list(range(len(next(iter(shards)).dataset)))


def test_each_kind_has_its_shape():
    assert set(table(8, kind="iid").sum(1)) == {250}
    assert set((table(10, kind="pathological", classes=3) > 0).sum(1)) == {3}
    skewed, even = (table(10, alpha=alpha) for alpha in (0.1, 100))
    assert (skewed.max(1) / skewed.sum(1)).mean() > 0.45 > 0.15 > (even.max(1) / even.sum(1)).mean()


@pytest.mark.parametrize(
    ("clients", "settings"),
    [
        (500, {"kind": "iid"}),
        (100, {"alpha": 0.001}),
        (3, {"kind": "pathological"}),
        (5, {"kind": "pathological", "classes": 11}),
    ],
)
def test_an_impossible_partition_is_refused(clients, settings):
    with pytest.raises(UserError, match="cannot be made"):
        table(clients, **settings)


def test_validation_data_is_as_biased_as_training_data():
    shards = simulate(DataSettings(validation=0.3), PartitionSettings(), 4, 0).values()
    dataset = next(iter(shards)).dataset
    aligned = dataset.labels.codes == dataset.biases["colour"].codes
    shares = [
        aligned[np.concatenate([getattr(s, split) for s in shards])].mean()
        for split in ("train", "validation", "test")
    ]
    assert shares == pytest.approx([0.95, 0.95, 0.1], abs=0.015)


CLEAN = "index,client,split\n2,Zürich,train\n0,b,test\n1200,b,train\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace(",", ";").replace("1200", "1.200").encode(),
        CLEAN.replace(",", "\t").encode(),
        CLEAN.replace(",", ", ").replace("1200", "1200.0").encode(),
        CLEAN.replace("index,client,split", "Index,CLIENT,Split").replace("test", "Test").encode(),
        f"Our split, by site\n\n{CLEAN},,\n\n".encode(),
        "split,index,client\ntrain,1200,b\ntrain,2,Zürich\ntest,0,b".encode(),
    ],
)
def test_a_partition_file_as_people_save_it(tmp_path, content):
    (tmp_path / "split.csv").write_bytes(content)
    rows, clients, splits = read_partition(tmp_path / "split.csv", 2000, Rules())
    assert rows.tolist() == [0, 2, 1200]
    assert [clients.names[code] for code in clients.codes] == ["b", "Zürich", "b"]
    assert splits.tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1200", "2000", "line 4: the index '2000' is not a row"),
        ("1200", "-1", "line 4: the index '-1'"),
        ("1200", "2", "line 4: the index 2 is already on line 2"),
        ("test", "maybe", "line 3: the split 'maybe'"),
        ("Zürich", "", "line 2: the client is empty"),
        ("client", "clint", "no column 'client'. Did you mean 'clint'"),
        (",test", "", "line 3: 2 cells, but the header has 3"),
    ],
)
def test_a_broken_partition_file_is_explained(tmp_path, old, new, message):
    (tmp_path / "split.csv").write_text(CLEAN.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        read_partition(tmp_path / "split.csv", 2000, Rules())
