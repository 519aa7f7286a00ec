"""A table's text is read right in the usual encodings, and a guess is shown with a sample."""

import pytest

from fl_debias.base.errors import UserError
from tests.fl_debias.data.test_own_data import look, saved


def towns(names):
    rows = (f"{20 + n % 37},{names[n % len(names)]},{n // 7 % 2}\n" for n in range(240))
    return "age,town,label\n" + "".join(rows)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf_8", ["zürich", "東京", "😀😀 ©®"]),
        ("cp1252", ["besançon", "genève", "zürich"]),
        ("cp1252", ["bodø", "logroño", "são paulo"]),
        ("cp1251", ["казань", "москва", "пермь"]),
        ("cp932", ["さいたま", "大阪", "東京"]),
    ],
)
def test_an_encoding_is_found_and_shown(tmp_path, encoding, names):
    found = look(saved(tmp_path, towns(names).encode(encoding)))
    assert found.schema.encoding["categorical"]["town"] == names
    assert f"read as {encoding}, with words such as '{names[0]}'" in found.notes[0]


def test_data_encoding_overrules_the_guess(tmp_path):
    path = saved(tmp_path, towns(["gdańsk", "łódź"]).encode("cp1250"))
    found = look(path, "data.encoding=windows-1250")
    assert found.schema.encoding["categorical"]["town"] == ["gdańsk", "łódź"]
    with pytest.raises(UserError, match="unknown encoding: klingon"):
        look(path, "data.encoding=klingon")


def test_one_latin_byte_does_not_garble_utf8_in_silence(tmp_path):
    path = saved(tmp_path, towns(["zürich", "genève"]).encode() + b"33,k\xf6ln,1\n")
    assert "If they look wrong, set data.encoding" in look(path).notes[0]
    with pytest.raises(UserError, match=r"visits\.csv.*byte 0xf6"):
        look(path, "data.encoding=utf-8")
