"""Data and augmentation from a user's code, data in memory, and clients whose inputs differ."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from fl_debias import Predictor
from fl_debias.base.errors import UserError
from fl_debias.commands.partition import write_partition
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.agreement import agree, require_banded
from fl_debias.data.site import read_site
from fl_debias.folders.run import Lent, RunFolder
from fl_debias.preflight import survey
from tests.fl_debias.data.test_own_data import SHORT, everything, look
from tests.support.runs import run, same, weights

LABELS = torch.arange(120) % 2
X = 100 * torch.randn(120, 4, generator=torch.Generator().manual_seed(0)) + 7
VECTORS = TensorDataset(X, LABELS, LABELS ^ (torch.arange(120) % 5 == 0))
BRIEF = "rounds=1", "analysis=false", "bise.enabled=false"


def frame(**columns):
    """Short columns are repeated."""
    rows = np.arange(240)
    columns = {"age": 20 + rows * 7 % 53, "label": rows // 7 % 2} | columns
    return pd.DataFrame({name: np.resize(values, 240) for name, values in columns.items()})


def halves(path):
    return dict(zip(("north", "south"), random_split(VECTORS, [60, 60]), strict=True))


def from_file(path):
    return TensorDataset(torch.from_numpy(np.load(path)), LABELS)


def tokens(path):
    return [(np.array([n % 2, 2, 3], np.int32), "ab"[n % 2], "xyz"[n % 3]) for n in range(120)]


def embedder(shape, classes):
    return nn.Sequential(
        nn.Embedding(4, 4), nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, classes)
    )


def unchanged(batch):
    return batch


def negated(batch):
    return -batch


def config(*settings, preset=None, data=None):
    return Lent(data).attached(resolve(preset, read_overrides(settings), data))


def test_a_function_gives_clients_whose_inputs_pass_unscaled():
    found = survey(config(f"data.name={__name__}:halves"))
    assert (list(found.shards), found.schema.biases) == (["north", "south"], {"bias": ["0", "1"]})
    seen = everything(found)
    assert sorted(x for part in seen[1] for x in part[1]) == sorted(X.tolist())
    assert everything(survey(found.config)) == seen  # as another worker would make it


def test_a_site_calls_the_function_with_its_own_path(tmp_path):
    np.save("x.npy", X)
    data = config(f"data.name={__name__}:from_file", "sites=a,b", "data.holdout=b").data
    sizes = [read_site(data, Path("x.npy"), tmp_path, 0, n).describe()["sizes"] for n in "ab"]
    assert sizes == [[81, 9, 30], [0, 0, 120]]
    data = config(f"data.name={__name__}:halves", "sites=north").data
    assert len(read_site(data, tmp_path, tmp_path, 0, "north").dataset) == 60
    with pytest.raises(UserError, match="part of Python"):
        read_site(config("data.name=os:listdir", "sites=a").data, tmp_path, tmp_path, 0, "a")


def test_sites_are_asked_for_the_edges_of_bands(tmp_path):
    frame(x=[1, 2]).to_csv("t.csv", index=False)

    def schema(*more):
        data = config("data.label=label", "data.bias=age", "sites=a", *more).data
        shard = read_site(data, Path("t.csv"), tmp_path, 0)
        require_banded("age", shard.dataset.biases["age"].names, data)
        return agree({"a": shard.describe()}, data)

    with pytest.raises(UserError, match=r"data\.bands="):
        schema()
    assert schema("data.bands=40").biases == {"age": ["under 40", "40 and over"]}


def test_tokens_stay_integers_from_training_to_prediction(tmp_path):
    names = f"data.name={__name__}:tokens", f"model.name={__name__}:embedder"
    folder = run(tmp_path / "run", *names, *BRIEF, "rounds=8", "train.lr=0.3", preset=None)
    predictor = Predictor(folder.path, trust=[name.partition("=")[2] for name in names])
    assert predictor.predict(torch.tensor([[0, 2, 3], [1, 2, 3]])).labels == ["a", "b"]


def test_pil_images_are_fetched_when_needed():
    class Pictures:
        fetched = 0

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.fetched += 1
            return Image.new("RGB", (8, 9), (255, 0, 51)), index % 2

    found = survey(config(data=(pictures := Pictures())))
    before, train = pictures.fetched, found.shards["0"].encode(found.schema).train
    assert train.fetch(torch.arange(3))[0, :, 0, 0].tolist() == pytest.approx([1, 0, 0.2])
    assert (pictures.fetched - before, found.schema.encoding["shape"]) == (3, [3, 9, 8])
    assert found.config.model.name == "compact"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DataLoader(VECTORS), "is a DataLoader"),
        (X, "must be a torch Dataset"),
        ({"a": VECTORS, "b": []}, "client 'b' is empty"),
        ([X[0], X[1]], r"must be \(x, label\)"),
        ([(X[0], 0), (X[0, :2], 1)], "Item 1 differs"),
        ([("words", 0)], "not a str"),
        ([(X[0] / 0, 0)], "NaN or infinity"),
    ],
)
def test_unusable_datasets_are_explained(data, cause):
    with pytest.raises(UserError, match=cause):
        survey(config(data=data))


@pytest.mark.parametrize("data", [frame(), {"a": VECTORS, "b": VECTORS}], ids=["frame", "dict"])
def test_a_run_from_memory_asks_for_its_data_again(tmp_path, data):
    path = survey(config(data=data)).create_folder(tmp_path / "run").path
    with pytest.raises(UserError, match=r"object in memory.*data="):
        survey(RunFolder.open(path).config())
    assert survey(RunFolder.open(path, Lent(data)).config()).schema.labels == ["0", "1"]


def test_a_users_augmentation_changes_training_on_any_inputs(tmp_path):
    frame().to_csv("t.csv", index=False)

    def trained(name):
        augment = f"train.augment={__name__}:{name}"
        return weights(run(tmp_path / name, "data.path=t.csv", augment, *BRIEF, preset=None))

    plain = weights(run(tmp_path / "plain", "data.path=t.csv", *BRIEF, preset=None))
    assert same(trained("unchanged"), plain)
    assert not same(trained("negated"), plain)


def test_clients_of_a_feature_partition_differ_in_turn_and_a_row_never_changes():
    bar = np.zeros((300, 1, 9, 9), np.float32)
    bar[:, :, 4] = 1
    np.savez("bars.npz", x=bar, y=np.arange(300) % 2)
    found, slants = look("bars.npz", "partition.kind=feature", "clients=3"), []
    for shard in found.shards.values():
        fetch = shard.encode(found.schema).train.fetch
        batch = fetch(torch.arange(60))
        assert torch.equal(fetch(torch.tensor([7]))[0], batch[7])
        mean = batch.mean(0)[0]
        slants.append(round(float(mean[2, 2] - mean[2, 6]) / 3))
    assert slants in ([-1, 0, 1], [1, 0, -1])


def test_a_feature_partition_of_a_table_shifts_its_numbers_alone():
    frame(ward=["a", "b", "c"]).to_csv("t.csv", index=False)
    shifted, plain = (everything(look("t.csv", *s))[1] for s in (["partition.shift=2"], []))
    changes = [np.subtract(a[1], b[1]) for a, b in zip(shifted[::3], plain[::3], strict=True)]
    assert np.ptp([change[:, 0].mean() for change in changes]) > 0.3
    assert not any(change[:, 1:].any() for change in changes)


@pytest.mark.parametrize(
    "settings",
    [
        (f"data.name={__name__}:halves", "data.holdout=south"),
        ("data.path=t.csv", "data.bias=age,region", "partition.kind=feature", "data.missing=-9"),
    ],
)
def test_a_partitions_folders_hold_what_the_simulation_sees(tmp_path, settings):
    frame(x=["1,5", "-9", "2,25"], region=["NA", "EU"]).to_csv("t.csv", index=False, sep=";")
    found = survey(config(*settings, *SHORT))
    folders = write_partition(found.config, tmp_path / "parts")
    data = config(f"sites={','.join(folders)}", preset="parts/experiment.yaml").data
    shards = {name: read_site(data, path, tmp_path, 0, name) for name, path in folders.items()}
    schema = agree({name: shard.describe() for name, shard in shards.items()}, data)
    assert everything(type(found)(found.config, schema, shards, {}, [])) == everything(found)
