"""Every form gives every kind of target, leaks nothing, and is partitioned as it is simulated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from fl_debias import Predictor
from fl_debias.base.errors import UserError
from fl_debias.commands.partition import write_partition
from fl_debias.data.agreement import agree
from fl_debias.data.dataset import Split
from fl_debias.data.forms.base import Form, Rows
from fl_debias.data.forms.registry import FORMS
from fl_debias.data.forms.table import table_of, write_list
from fl_debias.data.inputs.given import Given, agree_given
from fl_debias.data.settings import DataSettings
from fl_debias.data.site import read_site
from fl_debias.data.tables.rules import SiteMapping
from fl_debias.inference.sources import Reader
from fl_debias.preflight import survey
from tests.fl_debias.data.test_datasets import config
from tests.fl_debias.data.test_own_data import dataset, everything, look, says, splits_of
from tests.support.backbones import tiny_vision
from tests.support.runs import run
from tests.support.scans import dicom, nifti, series

ROWS = np.arange(80)
RNG = np.random.default_rng(0)
X, IMAGES = RNG.normal(size=(80, 3)), RNG.integers(0, 256, (80, 8, 8), np.uint8)
TARGETS = {
    "labels": np.where(RNG.random((80, 2)) < 0.1, np.nan, RNG.random((80, 2)) < 0.5),
    "number": (X[:, :1] * 10).round(3),
}
WARDS, PEOPLE = np.array(["ear", "eye"])[ROWS % 3 // 2], ROWS // 2
TWO = "clients=2", "model.pretrained=false"


def saved(folder="images", images=IMAGES):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for n, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{n}.png")
    return [f"{folder}/{n}.png" for n in range(len(images))]


def in_form(form, y, *more):
    names = ["a", "b"][: y.shape[1]]
    roles = f"data.label={','.join(names)}", "data.audit=ward", "data.group=person", *TWO, *more
    others = {"ward": WARDS, "person": PEOPLE}
    if form == "tuples":
        return config(*roles, data=list(zip(X, y, WARDS, PEOPLE, strict=True)))
    arrays = {"x": X, "y" if len(names) > 1 else "a": y} | others
    if form == "dicts":
        return config(*roles, data=[{k: v[row] for k, v in arrays.items()} for row in ROWS])
    if form == "arrays":
        return config(*roles, data=arrays)
    inputs = {"table": X[:, 1], "text": [f"seen again on day {n}" for n in ROWS]}
    columns = {form: saved() if form == "image" else inputs[form]} | others
    pd.DataFrame(columns | dict(zip(names, y.T, strict=True))).to_csv("t.csv", index=False)
    return config("data.path=t.csv", *roles)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("form", ["table", "text", "image", "arrays", "tuples", "dicts"])
def test_targets_audits_and_groups_reach_the_clients(form, kind):
    found = survey(in_form(form, TARGETS[kind]))
    schema = found.schema
    assert (schema.target["kind"], schema.audits) == (kind, {"ward": ["ear", "eye"]})
    for shard in found.shards.values():
        data, expected = shard.encode(schema), TARGETS[kind][shard.train]
        if kind == "number":
            expected = (expected[:, 0] - schema.target["mean"]) / schema.target["deviation"]
        np.testing.assert_allclose(data.train.labels, expected, rtol=1e-5)
        assert data.audits[Split.TEST][:, 0].tolist() == (WARDS[shard.test] == "eye").tolist()
    assert len({(PEOPLE[row], split) for row, split in splits_of(found).items()}) == 40


def of_series():
    for n in range(40):
        series(f"ct/{'ab'[n % 2]}/{n}", IMAGES[2 * n : 2 * n + 2], PatientSex="FM"[n % 3 // 2])
    return config("data.path=ct", "data.bias=sex", *TWO)


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_form("image", TARGETS["labels"], "data.features=ward"),
        lambda: in_form("text", TARGETS["number"]),
        lambda: in_form("arrays", TARGETS["labels"]),
        lambda: in_form("tuples", TARGETS["number"]),
        of_series,
    ],
)
def test_sites_read_a_partition_as_it_was_simulated(tmp_path, make):
    found = survey(make())
    folders = write_partition(found.config, tmp_path / "parts")
    data = config(f"sites={','.join(folders)}", preset="parts/experiment.yaml").data
    shards = {name: read_site(data, path, tmp_path, 0, name) for name, path in folders.items()}
    schema = agree({name: shard.describe() for name, shard in shards.items()}, data, found.schema)
    assert repr(everything(type(found)(found.config, schema, shards, {}, []))[1]) == repr(
        everything(found)[1]
    )


@pytest.mark.parametrize("form", ["text", "image"])
def test_columns_join_a_text_or_an_image_in_training_and_in_predict(form):
    pd.DataFrame(
        {form: saved() if form == "image" else [f"seen again on day {n}" for n in ROWS]}
        | {"dose": X[:, 0], "label": ROWS % 2}
    ).to_csv("t.csv", index=False)
    found = look("t.csv", *TWO, *["data.features=dose"] * (form == "image"))
    encoding, rows = found.schema.encoding, torch.arange(80)
    assert list(encoding["parts"]["columns"]["numeric"]) == ["dose"]
    new, _ = Reader(encoding, found.config.data).read(pd.read_csv("t.csv").iloc[:, ::-1])
    assert torch.allclose(
        new.encoder(encoding)(rows), dataset(found).inputs.encoder(encoding)(rows)
    )


@pytest.mark.parametrize("splitting", ["stratified", "independent"])
@pytest.mark.parametrize("form", ["files", "arrays", "dataset"])
def test_copies_of_an_image_stay_in_one_split(form, splitting):
    images, labels, settings = IMAGES[ROWS % 40], ROWS % 2, (*TWO, f"data.splitting={splitting}")
    if form == "files":
        data = pd.DataFrame({"image": saved(images=images), "label": labels})
    elif form == "arrays":
        data = images, labels
    else:
        data = TensorDataset(torch.tensor(images)[:, None], torch.tensor(labels))
    splits = splits_of(survey(config(*settings, data=data)))
    assert len({(row % 40, split) for row, split in splits.items()}) == 40
    assert len(set(splits.values())) == 3


def test_a_training_image_that_is_also_a_test_image_is_left_out():
    saved("set/train/a", IMAGES[:20]), saved("set/train/b", IMAGES[20:40])
    saved("set/test/a", IMAGES[[0, 40, 41]]), saved("set/test/b", IMAGES[42:45])
    found = look("set", *TWO)
    splits = list(splits_of(found).values())
    assert (len(splits), splits.count("test")) == (45, 6)
    assert says(found, "holds out the same input")


def test_a_site_maps_the_names_of_its_class_folders(tmp_path):
    saved("set/krank", IMAGES[:10]), saved("set/well", IMAGES[10:20])
    data, mapping = (
        DataSettings(name="image-folders"),
        SiteMapping(codes={"label": {"krank": "ill"}}),
    )
    shard = read_site(data, tmp_path / "set", tmp_path, 0, "north", mapping)
    assert shard.dataset.labels.names == ["ill", "well"]


def test_classes_go_by_name_however_a_dataset_numbers_them():
    for site, names in {"north": "?bc", "south": "?c"}.items():
        for name in names:
            saved(f"{site}/{name}", np.full((12, 8, 8), ord(name), np.uint8))
    south = ConcatDataset([Subset(ImageFolder("south"), range(n, 24, 2)) for n in (0, 1)])
    north = ImageFolder("north", target_transform=torch.tensor)
    found = survey(config(data={"north": north, "south": south}))
    train = found.shards["south"].encode(found.schema).train
    shades = (train.fetch(torch.arange(len(train)))[:, 0, 0, 0] * 255).round()
    assert [found.schema.labels[code] for code in train.labels] == [chr(int(s)) for s in shades]
    assert found.schema.labels == ["?", "b", "c"]
    with pytest.raises(UserError, match="number different classes"):
        config(data={site: Wrapped(ImageFolder(site)) for site in ("north", "south")})


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.parametrize("name", ["x_{} y_{}", "{}_images {}_labels", "X-{} Y-{}"])
def test_the_arrays_of_each_split_are_found(name):
    parts = {"training": ROWS[:50], "valid": ROWS[50:60], "test": ROWS[60:]}
    x, y = name.split()
    arrays = {x.format(split): X[rows] for split, rows in parts.items()}
    arrays |= {y.format(split): np.eye(2)[rows % 2] for split, rows in parts.items()}
    np.savez("set.npz", **arrays)
    found = look("set.npz", "clients=2")
    assert sorted(splits_of(found).items()) == list(
        enumerate(["train"] * 50 + ["validation"] * 10 + ["test"] * 20)
    )
    assert dataset(found).labels.codes.tolist() == (ROWS % 2).tolist()


@pytest.mark.parametrize("extra", [X[:, 0], X, IMAGES])
def test_no_array_is_dropped_in_silence(extra):
    np.savez("set.npz", x=X, y=ROWS % 2, extra=extra)
    with pytest.raises(UserError, match=r"also holds extra.*data\.ignore"):
        look("set.npz", "clients=2")
    assert look("set.npz", "clients=2", "data.ignore=extra").schema.encoding["shape"] == [3]


@pytest.mark.parametrize(
    ("data", "new", "cause"),
    [
        ((X, ROWS % 2), pd.DataFrame(X), "no names"),
        ((IMAGES, ROWS % 2), IMAGES / 255, "on that scale"),
        ((IMAGES / 255, ROWS % 2), IMAGES, "on that scale"),
        (list(zip(IMAGES[:, None] / 255, ROWS % 2, strict=True)), IMAGES[:, None], "not .* bytes"),
        (list(zip(IMAGES[:, None], ROWS % 2, strict=True)), IMAGES[:, None] / 255, "fractions"),
    ],
    ids=range(5),
)
def test_predict_refuses_arrays_that_it_would_misread(data, new, cause):
    found = survey(config("clients=2", data=data))
    with pytest.raises(UserError, match=cause):
        Reader(found.schema.encoding, found.config.data).read(new)


def test_a_volumes_features_are_the_mean_of_its_slices(tmp_path):
    volumes = IMAGES[np.arange(200).reshape(40, 5) % 79]
    for n, volume in enumerate(volumes):
        nifti(f"mri/{n % 2}/{n:02}.nii", volume)
    model = f"model.pretrained={tiny_vision(tmp_path / 'vision')}", "clients=2"

    def features(found, source):
        inputs, names = Reader(found.schema.encoding, found.config.data).read(source)
        return inputs.encoder(found.schema.encoding)(torch.arange(len(names)))

    files, held = look("mri", *model), survey(config(*model, data=(volumes, np.arange(40) % 2)))
    slices = [dicom(f"{at}.dcm", pixels, 8) for at, pixels in enumerate(volumes[0])]
    expected = features(files, slices).mean(0)
    for found, source in ((files, "mri/0/00.nii"), (held, volumes[:1])):
        assert torch.allclose(features(found, source)[0], expected, atol=0.02)


class Signals(Form):
    """A list whose column `signal` holds numbers, separated by spaces."""

    def claims(self, source, data):
        return isinstance(source, Path) and source.suffix == ".signals"

    def open(self, source, data, encoding=None):
        table = table_of(source, data)
        x = np.array([cell.split() for cell in table["signal"]], float)
        return Rows(table, lambda table, notes: Given([x[:, None]], encoding))

    def agree(self, descriptions, data):
        return agree_given(descriptions)

    def write(self, inputs, rows, columns, folder):
        signals = [" ".join(map(str, inputs[row].tolist())) for row in rows]
        write_list({"signal": signals} | columns, folder)


def test_a_new_form_is_one_class_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMS, "signals", Signals())
    signals = [f"{3 * (n % 2) + a} {b}" for n, (a, b, _) in enumerate(X / 4)]
    pd.DataFrame({"signal": signals, "label": ["low", "high"] * 40}).to_csv(
        "t.signals", index=False
    )
    settings = "data.path=t.signals", "clients=2", "rounds=4", "analysis=false"
    folder = run(tmp_path / "run", *settings, preset=None)
    assert Predictor(folder.path).predict("t.signals").labels == ["low", "high"] * 40
    folders = write_partition(folder.config(), tmp_path / "parts")
    data = config("sites=0,1", preset="parts/experiment.yaml").data
    assert sum(len(read_site(data, path, tmp_path, 0).dataset) for path in folders.values()) == 80


def test_a_list_of_ids_finds_its_images_in_several_folders():
    for row, path in enumerate(map(Path, saved("all"))):
        Path(f"part{row // 60}").mkdir(exist_ok=True)
        path.rename(f"part{row // 60}/ISIC_{row}.png")
    table = pd.DataFrame({"image_id": [f"ISIC_{row}" for row in ROWS], "label": ROWS % 2})
    table.to_csv("t.csv", index=False)
    files = dataset(look("t.csv", *TWO)).inputs.files
    assert [own[0].parts[-2:] for own in files[59:61]] == [
        ("part0", "ISIC_59.png"),
        ("part1", "ISIC_60.png"),
    ]
    Path("part0/ISIC_70.jpg").touch()
    with pytest.raises(UserError, match=r"both part0/ISIC_70\.jpg and part1/ISIC_70\.png"):
        look("t.csv", *TWO)


def test_numbers_name_images_only_if_the_user_says_so():
    saved()
    pd.DataFrame({"id": ROWS, "dose": X[:, 0], "label": ROWS % 2}).to_csv("t.csv", index=False)
    assert look("t.csv", "clients=2").config.data.name == "table"
    assert dataset(look("t.csv", *TWO, "data.image=id")).inputs.files[7][0].name == "7.png"


def test_a_code_for_missing_in_an_array_is_asked_about():
    data = np.where(ROWS[:, None] % 10 == [99, 3, 99], -999, X), ROWS % 2
    with pytest.raises(UserError, match=r"row 4, '-999': column 1 of x"):
        survey(config("clients=2", data=data))
    assert len(dataset(survey(config("clients=2", "data.not_missing=-999", data=data)))) == 80
