"""A table's reader loses and changes nothing in silence."""

import datetime
import decimal
import io

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from fl_debias.base.console import plain_console
from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_overrides
from fl_debias.config.resolve import resolve
from fl_debias.data.tables.numbers import parse
from fl_debias.data.tables.rules import Rules
from fl_debias.data.tables.table import TEXT
from fl_debias.folders.run import Lent
from fl_debias.preflight import survey
from fl_debias.report.survey import print_survey
from tests.fl_debias.data.test_own_data import ROLES, SHORT, everything, look, saved, visits
from tests.support.runs import finish, run, same, weights
from tests.support.tables import AGES, ROWS, Read, frame


def read(*settings, **columns):
    frame(**columns).to_csv("t.csv", index=False)
    return look("t.csv", "bise.enabled=false", *settings)


def dataset(found):
    return next(iter(found.shards.values())).dataset


def says(found, text):
    return text in " ".join(found.notes)


def test_a_dataframe_and_its_files_give_identical_weights(tmp_path):
    table = visits().assign(
        outcome=lambda t: t.outcome == "=1+1",
        dose=np.where(np.arange(400) % 9, np.arange(400) % 31 / 7, np.nan).astype(np.float32),
        seen=pd.date_range("2024-01-01", periods=400),
        stage=pd.Categorical(["I", "II", None, "III"] * 100),
        beds=pd.array([1, None, 3, 4] * 100, "Int64"),
    )
    settings = *ROLES, *SHORT, "model.width=0.2"
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    pd.read_csv("t.csv", keep_default_na=False, na_values="").to_excel("t.xlsx", index=False)
    found = survey(Lent(table).attached(resolve(None, read_overrides(settings), table)))
    expected = weights(finish(found.create_folder(tmp_path / "memory")), "finetuned")
    for suffix in ("csv", "parquet", "xlsx"):
        folder = run(tmp_path / suffix, f"data.path=t.{suffix}", *settings, preset=None)
        assert same(weights(folder, "finetuned"), expected), suffix


def test_a_spreadsheet_with_a_title_dates_merged_cells_and_other_sheets():
    table, book = frame(site=["a"] * 120 + ["b"] * 120, dose=[1.234, 2.5]), openpyxl.Workbook()
    book.active.append(["About"]), book.active.append(["These are visits"])
    sheet = book.create_sheet("Visits")
    for row in (["Visits in 2024"], [], [None, *table.columns, "day"]):
        sheet.append(row)
    for row in table.itertuples(index=False):
        sheet.append([None, *row, datetime.date(2024, 1, 1 + row.age % 28)])
    sheet.merge_cells("D4:D123"), sheet.append([]), sheet.append([None, "Source: the ward"])
    book.save("t.xlsx")
    days = [f"{1 + age % 28}.1.2024" for age in table.age]
    table.assign(day=days).to_csv("t.csv", index=False)
    found = look("t.xlsx", "data.client=site", "data.decimal=comma")
    assert everything(found) == everything(look("t.csv", "data.client=site"))
    assert says(found, "row 245, 'Source: the ward', is left out")

    book.copy_worksheet(sheet).title = "Old"
    book.save("t.xlsx")
    with pytest.raises(UserError, match=r"'Visits', 'Old'\. Name one in data\.sheet"):
        look("t.xlsx")
    assert says(look("t.xlsx", "data.sheet=old"), "its sheet 'Old'")
    with pytest.raises(UserError, match=r"no sheet 'Visit'\. Did you mean 'Visits'"):
        look("t.xlsx", "data.sheet=Visit")


def test_parquet_with_every_kind_of_column():
    columns = {
        "label": pa.array([b"no", b"yes"] * 120),
        "when": pa.array(np.arange(ROWS) + 10**18, pa.timestamp("ns", "UTC")),
        "ratio": pa.array([1.5, np.inf, -np.inf, 1e-120] * 60),
        "cost": pa.array([decimal.Decimal("1.250"), None, decimal.Decimal("2.000")] * 80),
        "bytes": pa.array([b"\xff", b"\xfe"] * 120),
        "nested": pa.array([[n] for n in range(ROWS)]),
    }
    parquet.write_table(pa.table(columns), "t.parquet", row_group_size=100)
    with pytest.raises(UserError, match="nested holds a list"):
        look("t.parquet")
    found = look("t.parquet", "data.ignore=nested")
    numeric = dataset(found).inputs.numeric
    assert found.schema.labels == ["no", "yes"]
    np.testing.assert_equal(numeric["ratio"][:4], [1.5, np.nan, np.nan, 1e-120])
    np.testing.assert_equal(numeric["cost"][:3], [1.25, np.nan, 2])
    assert len(found.schema.encoding["categorical"]["bytes"]) == 2
    assert numeric["when"][0] == pytest.approx(25569 + 1e9 / 86400)
    assert says(found, "120 cells ('inf', '-inf') are read as missing")


NUMBERS = {
    "point": {"1,234.5": 1234.5, "₹1,23,456": 123456, "(3)": -3, "-$5": -5, "12 %": 12, "+.5": 0.5},
    "comma": {
        "1.234,5": 1234.5,
        "1\xa0234,5 €": 1234.5,
        "1'000": 1000,
        "\u22122,5": -2.5,
        "٤٢": 42,
    },
}


@pytest.mark.parametrize("style", NUMBERS)
def test_numbers_as_people_write_them_and_what_only_looks_like_one(style):
    others = ["5'10", "120 80", "10²", "1½", "5$10", "1-2", "<5", "1e999", "0x10", "1_000"]
    found = parse(pa.array([*NUMBERS[style], *others], TEXT), style, Rules())
    np.testing.assert_equal(found, [*NUMBERS[style].values(), *[np.nan] * len(others)])


@pytest.mark.parametrize("word", ["unknown", "Not recorded", "#DIV/0!", "unbekannt", "不明"])
@pytest.mark.parametrize("numbers", [AGES, [n + 0.5 for n in range(ROWS)]], ids=["few", "many"])
def test_a_word_for_an_unknown_number_is_missing(word, numbers):
    found = read(x=[word if row % 4 == 0 else n for row, n in enumerate(numbers)])
    np.testing.assert_equal(dataset(found).inputs.numeric["x"][:4], [np.nan, *numbers[1:4]])
    assert says(found, f"60 cells ('{word}') are read as missing")


@pytest.mark.parametrize(
    ("cells", "categories", "note"),
    [
        (["0389", "389", "4019"], 3, "'0389' may differ by its leading zero"),
        (["02134", "10001"], 0, "'02134' has a leading zero"),
        (["5'10", "5'4", "6'1"], 3, ""),
        (["120 80", "135 100"], 2, "since it holds '120 80'"),
        (["EU", "NA", ""], 2, "missing cells ('NA', empty)"),
        (["St Mary's", "St\xa0Mary\u2019s", "St  Mary's", "\uff21", "A"], 2, "is read with"),
        (["Ill", "ill", "well"], 2, "'ill' as 'Ill'"),
    ],
)
def test_what_is_done_to_a_column_is_said(cells, categories, note):
    found = read(x=cells)
    assert len(found.schema.encoding["categorical"].get("x", ())) == categories
    assert says(found, note)


def test_values_that_only_look_missing():
    assert read(label=["+", "-"]).schema.labels == ["+", "-"]
    assert read("data.bias=x", x=["NA", "EU", "APAC"]).schema.biases["x"] == ["APAC", "EU", "NA"]
    assert read("data.bias=x", x=["NA", "F", "M"]).schema.biases["x"] == ["(missing)", "F", "M"]
    assert read("data.not_missing=label:null", label=["null", "real"]).schema.labels[0] == "null"


def test_a_class_that_only_test_rows_have_is_quoted():
    found = read(split=["train", "train", "test", "test"], label=["a", "b", "a.", "b."])
    assert says(found, "in no training row: 'a.', 'b.'")


def test_two_columns_of_one_name_are_both_features(tmp_path):
    text = frame(dose=[1, 2], other=[3, 4, 5]).to_csv(index=False).replace("other", "Dose")
    assert list(look(saved(tmp_path, text)).schema.encoding["numeric"]) == [
        "age",
        "dose",
        "dose_(2)",
    ]


@pytest.mark.parametrize("delimiter", ",\t")
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter):
    def file(first, second):
        texts = [f"parcel {n} came {('late', 'early')[n % 2]} today" for n in range(300)]
        texts[100], texts[200], texts[250] = first, second, '"on\ntwo ""lines"""'
        rows = (f"{text}{delimiter}{n % 2}\n" for n, text in enumerate(texts))
        return saved(tmp_path, f"text{delimiter}label\n{''.join(rows)}")

    texts = dataset(look(file('"so late', '"Good" he said'), "model.pretrained=false")).inputs.texts
    assert len(texts) == 300
    assert [texts[n] for n in (100, 200, 250)] == ['"so late', '"Good" he said', 'on\ntwo "lines"']
    with pytest.raises(UserError, match="line 102: a quote in text takes in the next 100 lines"):
        look(file('"so late', 'a nail of 2"'))


def test_lines_are_counted_past_long_cells_comments_and_empty_rows(tmp_path):
    text = 'Title\n\na,label,\n"x\ny",0\n# a comment\n\n2,0,\n3,1,,\n4,1,\n5,2\n'
    with pytest.raises(UserError, match="line 11: the class '2'"):
        look(saved(tmp_path, text))


def test_spellings_of_a_client_are_one_client_and_no_name_is_refused():
    found = read("data.client=x", x=["North", "north", "North", "0", "0.0"])
    assert list(found.shards) == ["0", "North"]
    with pytest.raises(UserError, match="line 4: the client, x, is 'N/A', which means missing"):
        read("data.client=x", x=["a", "b", "N/A"])


@pytest.mark.parametrize(
    ("name", "form"), [("patient", "{}"), ("x", "P{:03}"), ("case_id", "c{}x")]
)
def test_a_patients_rows_stay_together(name, form):
    column = {name: [form.format(row // 4) for row in range(ROWS)]}
    found = read(**column)
    assert list(found.schema.encoding["numeric"] | found.schema.encoding["categorical"]) == ["age"]
    shards = found.shards.values()
    parts = [set(part // 4) for s in shards for part in (s.train, s.validation, s.test)]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 60
    assert sum(len(shard.test) for shard in shards) == 60
    with pytest.raises(UserError, match=f"Rows 1 and 3 share their {name}"):
        read(f"data.group={name}", split=["train", "train", "test"], **column)
    assert says(read(split=["train", "train", "test"], **column), f"one {name} into several splits")


def test_a_numeric_bias_is_cut_into_bands():
    found = read("data.bias=age,sex", sex=[0, 1], x=[1, 2, 3])
    assert found.config.data.bands == ["age:37", "age:55"]
    assert np.bincount(dataset(found).biases["age"].codes) == pytest.approx([80] * 3, abs=4)
    found = read(
        "data.bias=age,sex", "data.bands=60,40", age=[*AGES[1:], "?"], sex=[0, 1], x=[1, 2]
    )
    names = ["under 40", "40 to under 60", "60 and over", "(missing)"]
    assert found.schema.biases == {"age": names, "sex": ["0", "1"]}
    assert list(dataset(found).biases["age"].codes[:-1]) == [
        (a >= 40) + (a >= 60) for a in AGES[1:]
    ]
    assert len(read("data.bias=age", "data.categorical=age", x=[1, 2]).schema.biases["age"]) == 53


def test_a_held_out_client_has_no_influence():
    table, settings = (
        frame(site=["a", "b", "c"], x=range(50), y=["u", "v"]),
        ("data.bias=age", "data.client=site", "data.label=label"),
    )
    table[table.site != "b"].to_csv("without.csv", index=False)
    table.loc[table.site == "b", ["age", "x", "y"]] = 90, 1000, "w"
    table.to_csv("with.csv", index=False)
    found = look("with.csv", *settings, "data.holdout=b", "data.may_differ=x")
    without = look("without.csv", *settings)
    schema, seen = everything(found)
    assert (schema, [part for part in seen if part[0] != "b"]) == everything(without)
    assert found.shards["b"].describe()["sizes"] == [0, 0, 80]
    print_survey(plain_console(file=(text := io.StringIO())), found)
    assert "held out" in text.getvalue()
    for names, cause in (("B", "no client 'B'"), ("a,b,c", "no client to train")):
        with pytest.raises(UserError, match=cause):
            look("with.csv", *settings, f"data.holdout={names}")


def test_with_every_rule_off_a_table_is_read_as_the_first_release_read_it():
    columns = {"site": ["North", "north"], "x": ["5'10", "25%"], "region": ["NA", "EU", "EU"]}
    table = frame(**columns, y=[-999, *AGES], seen=["2024-01-31"], smokes=["yes", "no"])
    rules = dict.fromkeys(Rules.model_fields, False)
    found = Read(table, parsing=rules, client="site", bias="age,region", task="classes")
    biases = found.dataset.biases
    assert found.dataset.clients.names == ["North", "north"]
    assert {name: own[:2].tolist() for name, own in found.numeric.items()} == {
        "x": [510, 25],
        "y": [-999, 20],
    }
    assert list(found.inputs.categorical) == ["smokes"]
    assert (len(biases["age"].names), biases["region"].names[0]) == (53, "(missing)")
