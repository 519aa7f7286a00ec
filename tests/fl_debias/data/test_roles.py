"""Labels of each kind, audits, groups and splits, from a table's columns."""

import numpy as np
import pytest

from fl_debias.base.errors import UserError
from fl_debias.data.own.labels import as_given
from fl_debias.data.tables.table import OpenQuestion
from tests.support.tables import AGES, ROWS, Read, frame

NAN = np.nan


def test_several_labels_keep_a_row_whose_label_is_not_known():
    table = frame(a=[1, 0, None], b=["Yes", "no", "n/a", "?"], c=["pos", "neg", -9, "+", "-"])
    read = Read(table, label="a, b,c")
    targets = read.dataset.targets
    assert (targets.kind, targets.names) == ("labels", ["a", "b", "c"])
    expected = [[1, 1, 1], [0, 0, 0], [NAN] * 3, [1, NAN, 1], [0, 1, 0]]
    np.testing.assert_equal(targets.values[:5], expected)
    assert read.dataset.labels.codes.min() == 0
    assert list(read.numeric) == ["age", "label"]


@pytest.mark.parametrize(
    ("cells", "cause", "setting"),
    [
        ([1, 0, -1], "say yes or no", {"missing": "-1"}),
        (["high", "low"], "say yes or no", {"recode": "a:high=1,a:low=0"}),
        ([1, None], "never says no", {"recode": "a:=no"}),
    ],
)
def test_a_label_that_says_neither_yes_nor_no_is_asked_about(cells, cause, setting):
    with pytest.raises(UserError, match=cause):
        Read(frame(a=cells), label="a,label")
    assert Read(frame(a=cells), label="a,label", **setting).dataset.targets.values[1, 0] == 0


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("stage", range(5), "classes"),
        ("label", range(40), "classes"),
        ("icd_code", range(400, 430), "classes"),
        ("ok, or not", [0.5, 1.5], "classes"),
        ("label", [age + 0.5 for age in AGES], "number"),
        ("cost", range(1000, 9000, 7), "number"),
        ("label", AGES, None),
        ("outcome", range(1, 30), None),
        ("stay_days", range(1, 8), None),
        ("rating", [0.5, 1, 1.5], None),
    ],
)
def test_the_kind_of_target_follows_from_the_data_or_is_asked(name, cells, kind):
    table = frame(**{name: cells})
    if kind:
        assert Read(table, label=name).data.task == kind
        return
    with pytest.raises(OpenQuestion, match=r"data\.task=classes, or data\.task=number"):
        Read(table, label=name)
    assert Read(table, label=name, task="classes").dataset.targets is None
    assert Read(table, label=name, task="number").dataset.targets.values[1, 0] == cells[1]


def test_a_row_without_its_number_is_left_out():
    dataset = Read(frame(label=["", "-999", *(f"{age},5" for age in AGES)])).dataset
    np.testing.assert_equal(dataset.targets.values[:3, 0], [NAN, NAN, 20.5])
    assert dataset.labels.codes[:3].tolist() == [-1, -1, 0]


@pytest.mark.parametrize("classes", [[0, 1], ["ill", "well"]])
@pytest.mark.parametrize("code", [-9, 99, 999, ".a", "unknown", "Not recorded"])
def test_a_code_for_missing_is_no_class_and_no_bias_value(classes, code):
    dataset = Read(frame(label=[*classes, code], x=[code, *classes * 2]), bias="x").dataset
    assert dataset.labels.codes[:3].tolist() == [0, 1, -1]
    assert set(dataset.biases["x"].names) == {"(missing)", *map(str, classes)}
    kept = Read(frame(label=[*classes, code]), not_missing=code)
    assert len(kept.dataset.labels.names) == 3


def test_a_doubtful_code_among_classes_is_asked_about():
    for cells in ([0, 1, 9], [-1, *[0, 1] * 10]):
        with pytest.raises(OpenQuestion, match=r"data\.missing=label:(9|-1)"):
            Read(frame(label=cells))
    for cells in ([-1, 0, 1], ["none", "not spam", "spam"]):
        assert len(Read(frame(label=cells)).dataset.labels.names) == 3


@pytest.mark.parametrize("cells", [[False, True], [2, 10], [0.5, 1.5], ["0", "1"], ["no", "yes"]])
def test_labels_keep_their_type(cells):
    dataset = Read(frame(label=cells)).dataset
    back = as_given(dataset.labels.names, dataset.label_type)
    assert [(type(label), label) for label in back] == [(type(cell), cell) for cell in cells]


def test_an_audit_stays_a_feature_and_leaves_the_bias_alone():
    table = frame(sex=["f", "m"], bmi=range(18, 40))
    plain = Read(table, bias="bmi", bands="30")
    read = Read(table, bias="bmi", bands="30", audit="age,sex")
    assert read.encoding == plain.encoding
    assert read.dataset.biases["bmi"].names == ["under 30", "30 and over"]
    assert read.dataset.audits["age"].names == ["under 37", "37 to under 55", "55 and over"]
    with pytest.raises(OpenQuestion, match=r"data\.bands=age:40"):
        Read(table, audit="age", mapping={})


@pytest.mark.parametrize("label", ["", "120"])
def test_rows_of_totals_and_units_leave_no_trace(label):
    text = frame(sex=["f", "m"]).to_csv(index=False).replace("\n", "\nyears,(0/1),-\n", 1)
    with open("t.csv", "w") as file:
        file.write(f"{text}Total,{label},\n")
    dataset = Read("t.csv", bias="sex").dataset
    assert (len(dataset), dataset.biases["sex"].names) == (ROWS, ["f", "m"])


def test_a_value_that_reads_like_a_total_or_a_unit_keeps_its_row():
    read = Read(frame(grade=["(none)", "good", "average"])[["grade", "label"]])
    with open("new.csv", "w") as file:
        file.write("grade\n(none)\ngood\naverage\n")
    assert len(read.known("new.csv")) == 3


def test_a_row_without_a_label_has_no_say():
    table = frame(sex=["f", "m"], split=["train", "train", "test"]).astype(object)
    table.loc[0] = ["see below", None, None, None]
    read = Read(table, bias="sex")
    assert read.dataset.biases["sex"].names == ["f", "m"]
    assert read.numeric["age"][1:].tolist() == AGES[1:]


def test_numbered_folds_are_no_split_and_no_feature():
    read = Read(frame(fold=[0, 1, 2]))
    assert (read.dataset.splits, list(read.numeric)) == (None, ["age"])
    for name, cells in (("split", [0, 1, 2]), ("fold", ["train", "val", "test"])):
        assert Read(frame(**{name: cells})).dataset.splits[:3].tolist() == [0, 1, 2]
    with pytest.raises(OpenQuestion, match=r"data\.split=set"):
        Read(frame(set=[0, 1, 2]))


@pytest.mark.parametrize(
    "name", ["PatientID", "Patient #", "MRN", "study_subject_id", "Pat. Nr.", "Patientennummer"]
)
def test_a_persons_id_is_the_default_group_even_beside_other_ids(name):
    table = frame(doctor_id=range(20), **{name: [n // 30 for n in range(ROWS)]})
    dataset = Read(table).dataset
    assert dataset.groups.tolist() == [n // 30 for n in range(ROWS)]
    assert (dataset.group_keys[30], list(dataset.inputs.numeric)) == ("1", ["age"])
    assert Read(table, group="none").dataset.groups is None


def test_a_seldom_filled_comment_is_a_column_and_prose_is_not_dropped():
    notes = [f"seen again in {n} weeks by the nurse" for n in range(ROWS)]
    read = Read(frame(comment=[note * (n % 10 == 0) for n, note in enumerate(notes)]))
    assert (list(read.numeric), list(read.inputs.categorical)) == (["age"], ["comment"])
    with pytest.raises(OpenQuestion, match=r"comment holds prose\. Name it in data\.text"):
        Read(frame(comment=notes))


def test_a_quoted_text_of_several_lines_is_no_alarm():
    frame(note=["well, thanks\nand you", "a,b\nc", "x"])[["note", "label"]].to_csv(
        "t.csv", index=False
    )
    read = Read("t.csv")
    assert (len(read.dataset), "Warning" in read.notes) == (ROWS, False)


def test_a_split_of_two_numbers_is_asked_about():
    with pytest.raises(OpenQuestion, match=r"data\.recode=split:0=train,split:1=test"):
        Read(frame(split=[0, 1]))
    read = Read(frame(split=[0, 1]), recode="split:0=train,split:1=test")
    assert read.dataset.splits[:2].tolist() == [0, 2]


def test_several_findings_in_one_cell_are_asked_about():
    table = frame(label=["Mass", "Nodule", "Mass|Nodule"])
    with pytest.raises(OpenQuestion, match=r"Mass\|Nodule.*data\.label=a,b,c"):
        Read(table)
    assert len(Read(table, task="classes").dataset.labels.names) == 3
    assert Read(frame(label=["mild", "mild, recurring", "ear, nose"])).data.task == "classes"


def test_pytorchs_label_for_none_is_no_class():
    assert Read(frame(label=[0, 1, -100])).dataset.labels.codes[:3].tolist() == [0, 1, -1]
    assert len(Read(frame(label=[0, 100, -100])).dataset.labels.names) == 3


def test_a_column_of_vectors_is_not_dropped():
    with pytest.raises(OpenQuestion, match="embedding holds a list of numbers"):
        Read(frame(embedding=[np.array([n / 7, -1.5]) for n in range(ROWS)]))
    assert "band" in Read(frame(band=["[0, 9]", "[10, 19]"])).inputs.categorical
