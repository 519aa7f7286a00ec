"""Users' own files: recognised, read alike however they were saved, or refused with a cause."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fairlearn
from PIL import Image
from sklearn.metrics import accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fl_debias import Predictor
from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.tables import table as tables
from fl_debias.preflight import survey
from fl_debias.scores.fairness import wilson
from tests.support.runs import run

ROLES = "data.label=outcome", "data.bias=sex", "data.client=hospital"
SHORT = "rounds=3", "analysis=false", "bise.steps=4", "bise.finetune.steps=4", "bise.baselines=[]"


def visits(rows=400):
    rng = np.random.default_rng(0)
    sick = rng.random(rows) < 0.4
    return pd.DataFrame(
        {
            "patient_id": [f"P{number:04}" for number in range(rows)],
            "weight": (70 + 15 * sick + rng.normal(0, 10, rows)).round(2),
            "visits": rng.integers(0, 9, rows),
            "ward": np.where(
                rng.random(rows) < 0.3 + 0.4 * sick, "Chirurgie générale", "ear, nose"
            ),
            "sex": np.where(rng.random(rows) < 0.2 + 0.6 * sick, "F", "M"),
            "hospital": rng.choice(["../x", "Zürich", "NA"], rows),
            "outcome": np.where(sick, "=1+1", "<script>"),
        }
    )


CLEAN = visits().to_csv(index=False, lineterminator="\n")


def look(path, *settings):
    return survey(resolve(None, read_overrides([f"data.path={path}", *settings])))


def dataset(found):
    return next(iter(found.shards.values())).dataset


def says(found, text):
    return text in " ".join(found.notes)


def splits_of(found):
    parts = (
        (n, getattr(s, n)) for s in found.shards.values() for n in ("train", "validation", "test")
    )
    return {row: name for name, rows in parts for row in rows.tolist()}


def everything(found):
    """What training would see."""
    clients = {name: shard.encode(found.schema) for name, shard in found.shards.items()}
    seen = [
        (name, s.fetch(torch.arange(len(s))).tolist(), s.labels.tolist(), s.biases.tolist())
        for name, data in clients.items()
        for s in (data.train, data.validation, data.test)
    ]
    return found.schema, seen


def saved(tmp_path, content, name="visits.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "semicolons": visits().to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": visits().to_csv(index=False, decimal=","),
    "tabs": visits().to_csv(index=False, sep="\t"),
    "spaces": re.sub(r",(?! )", ", ", CLEAN),
    "title": f"Visits, exported 2024\n\n{CLEAN}",
    "padded title": f"Visits,,,,,,\n{CLEAN}",
    "empty rows": CLEAN.replace("P0007", "\n,,,,,,\nP0007") + "\n\n",
    "header case": visits().rename(columns=str.upper).to_csv(index=False),
    "index column": visits().to_csv(),
    "column order": visits().iloc[:, ::-1].to_csv(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(tmp_path, form):
    clean, other = saved(tmp_path, CLEAN), saved(tmp_path, FORMS[form], "other.csv")
    assert everything(look(other, *ROLES)) == everything(look(clean, *ROLES))


def test_parquet_equals_csv(tmp_path):
    visits().to_parquet("visits.parquet")
    assert everything(look("visits.parquet", *ROLES)) == everything(
        look(saved(tmp_path, CLEAN), *ROLES)
    )


def test_only_features_are_features_and_only_training_rows_set_their_scale(tmp_path):
    table = visits().assign(Subset=["Train", "Train", "val", "TEST"] * 100)
    table.loc[table.Subset != "Train", ["weight", "ward"]] = 1000.0, "unseen"
    table.to_csv("visits.csv", index=False)
    found = look("visits.csv", *ROLES)
    encoding, training = found.schema.encoding, table[table.Subset == "Train"]
    assert encoding["categorical"] == {"ward": ["chirurgie générale", "ear, nose"]}
    assert list(encoding["numeric"]) == ["visits", "weight"]
    assert encoding["numeric"]["weight"]["mean"] == pytest.approx(training.weight.mean())
    assert encoding["numeric"]["weight"]["deviation"] == pytest.approx(training.weight.std(ddof=0))
    assert sum(len(shard.test) for shard in found.shards.values()) == 100
    assert found.notes[1:2] == [
        "Warning: the column 'patient_id' is left out: it holds identifiers."
    ]
    assert (
        "sex"
        in look("visits.csv", *ROLES, "data.bias_as_feature=true").schema.encoding["categorical"]
    )


def test_missing_cells_are_counted_and_no_row_goes_silently(tmp_path):
    table = visits().astype(str)
    table.loc[:2, "weight"], table.loc[5, "ward"], table.loc[7:8, "outcome"] = (
        ["?", "NA", ""],
        "n/a",
        "?",
    )
    table.to_csv("visits.csv", index=False)
    found = look("visits.csv", *ROLES)
    assert sum(sum(shard.describe()["sizes"]) for shard in found.shards.values()) == 398
    for note in (
        "2 rows have no label and are left out, from line 9",
        "'weight', 3 cells ('?', 'NA', empty) are read as missing",
        "'ward' has 1 missing",
    ):
        assert note in " ".join(found.notes)


def test_a_word_among_a_few_codes_makes_a_category(tmp_path):
    found = look(saved(tmp_path, changed(slice(0, 30), "visits", "9+")), *ROLES)
    assert "9+" in found.schema.encoding["categorical"]["visits"]
    assert "read as categories, since it holds '9+'" in " ".join(found.notes)


def test_a_rare_group_is_in_every_split():
    table = visits()
    table.loc[:2, ["sex", "outcome"]] = "X", "<script>"
    table.to_csv("visits.csv", index=False)
    shards = look("visits.csv", *ROLES).shards.values()
    for split in ("train", "validation", "test"):
        assert sum((getattr(shard, split) < 3).sum() for shard in shards) == 1


def changed(row, column, value):
    table = visits().astype(str)
    table.loc[row, column] = value
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("outcome", "outcomes"), "no column 'outcome'. Did you mean 'outcomes'"),
        (changed(10, "weight", "heavy"), "line 12: 'heavy' is not a number"),
        (changed(10, "weight", "71,5"), "line 12: '71,5' is not a number with a decimal point"),
        (changed(3, "outcome", "typo"), "line 5: the class 'typo' of outcome is seen only once"),
        (changed(3, "hospital", ""), "line 5: the client, hospital, is empty"),
        (CLEAN.replace("visits", "Outcome"), "two columns named"),
        (CLEAN.replace("P0003", "P0003,extra"), "line 5: 8 cells, but the header has 7"),
        (
            visits().assign(weight=[f"1,{n:03}" for n in range(400)]).to_csv(sep=";"),
            "Set data.decimal",
        ),
        (CLEAN.splitlines()[0], "no rows"),
        (bytes(range(256)), "as text"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_broken_table_is_explained(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"visits\.csv.*{cause}"):
        look(saved(tmp_path, content), *ROLES)


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 300)
    with pytest.raises(UserError, match="more rows than the limit"):
        look(saved(tmp_path, CLEAN), *ROLES)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return run(
        folder / "run",
        f"data.path={saved(folder, CLEAN)}",
        *ROLES,
        *SHORT,
        "tensorboard=true",
        preset=None,
    )


def held_out(folder):
    splits = pd.read_csv(folder.splits_file, keep_default_na=False)
    return visits().iloc[splits.row[splits.split == "test"] - 1]


def test_predictions_give_the_reports_figures_and_fairlearns(trained):
    test = held_out(trained)
    test.iloc[:, ::-1].drop(columns=["outcome", "sex"]).to_csv(
        "test.csv", index=False, sep=";", decimal=","
    )
    for stage, scores in trained.summary()["stages"].items():
        guesses = np.array(Predictor(trained.path, stage).predict("test.csv").labels) == "=1+1"
        truth, groups = test.outcome == "=1+1", {"sensitive_features": test.sex}
        by_group = fairlearn.MetricFrame(
            metrics=accuracy_score,
            y_true=truth,
            y_pred=guesses,
            sensitive_features=test[["sex", "outcome"]],
        )
        assert scores["accuracy"] == pytest.approx(by_group.overall)
        assert scores["worst_group_accuracy"] == pytest.approx(by_group.group_min())
        assert scores["balanced_accuracy"] == pytest.approx(by_group.by_group.mean())
        parity, odds = scores["gaps"]["sex"].values()
        assert parity["gap"] == pytest.approx(
            fairlearn.demographic_parity_difference(truth, guesses, **groups)
        )
        assert odds["gap"] == pytest.approx(
            fairlearn.equalized_odds_difference(truth, guesses, **groups)
        )
        assert 0 <= odds["interval"][0] <= odds["gap"] < odds["interval"][1]
        assert 0 < guesses.mean() < 1


def test_the_wilson_interval_of_a_textbook_case():
    assert wilson(np.array(81), np.array(263)) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_prediction_copes_with_new_values_and_names_what_is_missing(trained):
    predictor, row = (
        Predictor(trained.path, client="../x"),
        {"weight": 99, "visits": None, "ward": "new"},
    )
    assert predictor.predict([row]).probabilities.sum() == pytest.approx(1)
    with pytest.raises(UserError, match="no column 'ward'"):
        predictor.predict([{"weight": 99, "visits": 1}])


def test_users_text_stays_text(trained):
    rows = list(
        csv.reader(
            io.StringIO(Predictor(trained.path).predict(visits().to_dict("records")).to_csv())
        )
    )
    assert rows[0] == ["row", "prediction", "p_<script>", "p_=1+1"]
    assert {row[1] for row in rows[1:]} == {"<script>", "'=1+1"}
    page = trained.report_file.read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert len(list(trained.clients.glob("*/personal"))) == 3
    assert not (trained.path / "x").exists()


def test_tensorboard_has_the_curves(trained):
    events = EventAccumulator(str(trained.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/accuracy")] == [1, 2, 3]


def waterbirds(root):
    """Its layout, with the slashes of Windows. Waterbirds are bright."""
    rows = []
    for number in range(90):
        bird, name = number % 2, f"001.Bird/{number}.png"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (12 + number % 3, 12), 60 + 130 * bird).save(root / name)
        rows.append(
            (
                number,
                name.replace("/", "\\"),
                bird,
                number % 5 // 2,
                int(bird != (number % 9 == 0)),
                "/o/ocean/1.jpg",
            )
        )
    columns = ["img_id", "img_filename", "y", "split", "place", "place_filename"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "metadata.csv", index=False)
    return root


def test_waterbirds_as_it_is(tmp_path):
    folder = run(
        tmp_path / "run",
        f"data.path={waterbirds(tmp_path / 'birds')}",
        "clients=2",
        *SHORT,
        preset=None,
    )
    data = folder.config().data
    assert (data.image, data.label, data.bias, data.split, data.image_size) == (
        "img_filename",
        "y",
        ["place"],
        "split",
        13,
    )
    predictor = Predictor(folder.path, "global")
    assert predictor.predict("birds/metadata.csv").labels == [0, 1] * 45
    assert predictor.predict("birds/001.Bird/7.png").labels == [1]

    (tmp_path / "birds/001.Bird/7.png").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"metadata\.csv, line 9: Cannot read the image .*7\.png"):
        look("birds")


def test_class_folders_need_no_settings(tmp_path):
    for number in range(80):
        (tmp_path / "pets" / "AB"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGBA", (9, 9)).save(tmp_path / "pets" / "AB"[number % 2] / f"{number}.PNG")
    found = look("pets")
    assert (found.schema.labels, found.schema.encoding["shape"], found.config.debiases) == (
        ["A", "B"],
        [3, 9, 9],
        False,
    )


def test_texts_with_a_vocabulary_of_common_training_words(tmp_path):
    moods = ["awful", "lovely"] * 100
    texts = [f"It was {mood}, said visitor{number}" for number, mood in enumerate(moods)]
    pd.DataFrame({"Review": texts, "Label": moods}).to_csv("reviews.csv", index=False)
    settings = "data.path=reviews.csv", "model.pretrained=false", "analysis=false"
    folder = run(tmp_path / "run", *settings, preset=None)
    assert set(survey(folder.config()).schema.encoding["vocabulary"]) == {
        "it",
        "was",
        "said",
        "awful",
        "lovely",
    }
    assert Predictor(folder.path).predict([{"review": "It was LOVELY, she said"}]).labels == [
        "lovely"
    ]


@pytest.mark.parametrize(
    ("shape", "expected"), [((6,), [6]), ((8, 8), [1, 8, 8]), ((8, 8, 3), [3, 8, 8])]
)
def test_arrays(tmp_path, shape, expected):
    labels = np.arange(160) % 2
    x = np.random.default_rng(0).normal(size=(160, *shape)) + 4 * labels.reshape(
        -1, *[1] * len(shape)
    )
    np.savez(
        "set.npz", X=x, y=np.array(["no", "yes"])[labels], bias=labels ^ (np.arange(160) % 7 == 0)
    )
    folder = run(tmp_path / "run", "data.path=set.npz", *SHORT, preset=None)
    assert survey(folder.config()).schema.encoding["shape"] == expected
    assert Predictor(folder.path, "global").predict("set.npz").labels == ["no", "yes"] * 80


def test_pickled_arrays_are_refused():
    np.savez("set.npz", x=np.zeros((2, 2)), y=np.array([{}, {}]))
    with pytest.raises(UserError, match="pickles are never read"):
        look("set.npz")
