"""One table gives the same encoded rows in every container, in training and in predict."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import torch
from pyarrow import feather, parquet

import fl_debias
from fl_debias.base.errors import UserError
from fl_debias.data.tables import table as tables
from tests.support.tables import Read, frame

SPELLINGS = "%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %B %Y", "%b %d, %Y", "%d%b%Y", "%d/%m/%y"


def drawn(rng, rows=60):
    start = datetime.date(1995, 1, 1)
    columns = {
        "dose": rng.normal(0, 10.0 ** rng.integers(-1, 4), rows).round(3).tolist(),
        "beds": rng.integers(0, 40, rows).tolist(),
        "share": (rng.integers(0, 101, rows) / 100).tolist(),
        "seen": [start + datetime.timedelta(int(n)) for n in rng.integers(0, 9000, rows)],
        "smokes": (rng.random(rows) < 0.4).tolist(),
        "ward": rng.choice(["ear, nose", "Zürich", "x"], rows).tolist(),
    }
    columns = {n: [None if rng.random() < 0.1 else v for v in c] for n, c in columns.items()}
    return columns | {"label": rng.integers(0, 2, rows).tolist()}


def containers(columns, rng):
    def each(name, change):
        return {name: [None if value is None else change(value) for value in columns[name]]}

    def shuffled(columns):
        return {name: columns[name] for name in rng.permutation(list(columns))}

    spelling, words = rng.choice(SPELLINGS), rng.choice([["no", "yes"], ["FALSE", "TRUE"]])
    shown = each("share", "{:.0%}".format) | each("seen", lambda day: day.strftime(spelling))
    shown |= each("smokes", lambda flag: words[int(flag)])
    pd.DataFrame(shuffled(columns | shown)).to_csv("t.csv", index=False, sep=";", decimal=",")
    arrow = pa.table(shuffled(columns))
    parquet.write_table(arrow, "t.parquet"), feather.write_feather(arrow, "t.feather")
    book = openpyxl.Workbook()
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        book.active.append(row)
    book.save("t.xlsx")

    wards = {1: "ear, nose", 2: "Zürich", 3: "x"}
    coded = columns | each("ward", {v: k for k, v in wards.items()}.get) | each("smokes", int)
    labels = {"variable_value_labels": {"ward": wards, "smokes": {0: "No", 1: "Yes"}}}
    pyreadstat.write_dta(pl.DataFrame(coded), "t.dta", **labels)
    spss = pd.DataFrame(coded | each("share", lambda share: round(100 * share)))
    pyreadstat.write_sav(
        spss.fillna({"beds": 41}),
        "t.sav",
        missing_ranges={"beds": [41]},
        variable_format={"share": "PCT5.0"},
        **labels,
    )
    pyreadstat.write_xport(pl.DataFrame(columns | each("smokes", int)), "t.xpt")
    files = [f"t.{end}" for end in ("csv", "parquet", "feather", "xlsx", "sav", "dta", "xpt")]
    polars = pl.DataFrame(shuffled(columns)).cast({"ward": pl.Categorical})
    pandas = pd.DataFrame(shuffled(columns)).astype({"seen": "datetime64[ns]", "beds": "Int64"})
    frames = {"pandas": pandas, "polars": polars, "lazy": polars.lazy(), "arrow": arrow}
    return dict(zip(files, files, strict=True)) | frames


@pytest.mark.parametrize("seed", range(4))
def test_every_container_gives_the_same_rows(seed):
    rng = np.random.default_rng(seed)
    sources = containers(columns := drawn(rng), rng)
    trained = {name: Read(source) for name, source in sources.items()}
    clean = trained["arrow"]
    np.testing.assert_equal(clean.numeric["share"], np.array(columns["share"], float))
    assert set(clean.numeric) == {"dose", "beds", "share", "seen", "smokes"}
    expected = clean.encoded(clean.inputs)
    for name, read in trained.items():
        assert read.dataset.labels.codes.tolist() == columns["label"], name
        assert read.dataset.label_type == "int", name
        torch.testing.assert_close(read.encoded(read.inputs), expected, msg=name)
        for model in (trained["t.csv"], trained["t.xlsx"]):
            torch.testing.assert_close(
                model.encoded(model.known(sources[name])), expected, msg=name
            )


def test_a_partly_labelled_column_stays_a_number():
    labels = {"pain": {1: "none", 5: "worst", 6: "Don't know"}, "sex": {1: "male", 2: "female"}}
    table = frame(pain=[1, 2, 3, 4, 5, 6], sex=[1, 2])
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels)
    read = Read("t.sav")
    np.testing.assert_equal(read.numeric["pain"][:6], [1, 2, 3, 4, 5, np.nan])
    assert read.inputs.categorical["sex"].names == ["female", "male"]
    with pytest.raises(UserError, match="sex holds '1', where training had female, male"):
        read.known(table)


def test_statas_missing_letters_and_short_floats():
    table = frame(dose=[0.1, 2.5, "a"])
    pyreadstat.write_dta(table, "t.dta", missing_user_values={"dose": ["a"]})
    frame(dose=np.float32([0.1, 2.5, np.nan])).to_stata("short.dta", write_index=False)
    for path in ("t.dta", "short.dta"):
        np.testing.assert_equal(Read(path).numeric["dose"][:3], [0.1, 2.5, np.nan])


@pytest.mark.parametrize("end", ["sav", "dta", "sas7bdat", "xpt", "por", "feather"])
def test_a_broken_file_is_named(tmp_path, end):
    (tmp_path / f"t.{end}").write_bytes(b"age,label\n" * 200)
    with pytest.raises(UserError, match=rf"Cannot read .*t\.{end}"):
        Read(tmp_path / f"t.{end}")


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_too_many_rows_are_refused_before_the_file_is_decoded(tmp_path, monkeypatch, end):
    monkeypatch.setattr(tables, "MAX_ROWS", 500)
    path = tmp_path / "t.csv"
    path.write_bytes(b"a,label" + end + (b"1,\0" + end) * 1000)
    with pytest.raises(UserError, match="more rows than the limit of 500"):
        Read(path)
    path.write_bytes(b"a,label" + end + (b'"x\ny\nz",0' + end + b"w,1" + end) * 240)
    assert len(Read(path).dataset) == 480


def test_too_many_columns_are_refused_as_such(tmp_path):
    header = ",".join(f"gene{n}" for n in range(200_000))
    (tmp_path / "t.csv").write_text(f"{header}\n" + (",".join("1" * 200_000) + "\n") * 2)
    with pytest.raises(UserError, match="200,000 columns; the limit is 5,000"):
        Read(tmp_path / "t.csv")


def test_a_run_on_an_spss_file_predicts_alike_for_a_csv_and_a_frame():
    rng = np.random.default_rng(0)
    columns = drawn(rng, 200)
    columns["label"] = [int((share or 0) > 0.5) for share in columns["share"]]
    sources = containers(columns, rng)
    settings = {"rounds": 2, "clients": 2, "analysis": False, "engine": "inline"}
    run = fl_debias.run(data="t.sav", settings=settings, out="out")
    shown, typed = run.predict("t.csv"), run.predict(sources["polars"])
    np.testing.assert_allclose(shown.probabilities, typed.probabilities, atol=1e-5)
    assert np.equal(shown.labels, columns["label"]).mean() > 0.85
