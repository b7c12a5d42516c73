"""The encodings of text files, and the limit on unpacking them."""

import gzip

import pytest

from fedsift import InputError
from fedsift.core.notes import collect_notes
from fedsift.data.readers import text_file
from tests.data.readers.saved_tables import CLEAN, read


@pytest.mark.parametrize("encoding", [None, "utf-8", "cp1250"])
@pytest.mark.parametrize(
    "cell",
    ["+POSITIVE", "~{<:Ky2;S{#~}", "\x1b$B$3$s\x1b(B", "<meta charset=koi8-r>é", "Ã©tÃ© 日本 🙂"],
)
def test_ascii_and_utf8_are_never_changed(tmp_path, cell, encoding):
    content = f"text,label\n{cell},a\n" + "-NEGATIVE,b\n+POSITIVE,a\n" * 15
    with collect_notes() as notes:
        table = read(tmp_path, content.encode(), encoding=encoding)
    assert table.cells("text")[0] == cell
    assert notes == []


@pytest.mark.parametrize(
    "cell", ["Große Straße", "España", "Tromsø", "5 µg", "città", "£5", "it’s"]
)
def test_one_accent_in_a_file_is_windows_1252(tmp_path, cell):
    content = "x,text,label\n" + "1.5,Main Street,a\n2.25,Bern,b\n" * 45 + f"1,{cell},a\n"
    assert read(tmp_path, content.encode("cp1252")).cells("text")[90] == cell


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [
        ("cp1251", "очень хороший товар и быстрая доставка"),
        ("cp1253", "η παραγγελία ήρθε πολύ αργά"),
        ("shift-jis", "配送が遅いので商品を返品したいです"),
        ("euc-kr", "배송이 너무 느려서 환불하고 싶어요"),
        ("gbk", "发货太慢了我要退货"),
    ],
)
def test_text_in_another_script_is_recognised_with_a_note(tmp_path, encoding, cell):
    content = "text,label\n" + f"{cell},a\n" * 9
    with collect_notes() as notes:
        assert read(tmp_path, content.encode(encoding)).cells("text")[0] == cell
    assert "data.encoding" in notes[0]


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [("cp1251", "очень хороший товар"), ("shift-jis", "日本\\a~"), ("utf-8", "\x1b[31mred\x1b[0m")],
)
def test_a_named_encoding_is_obeyed(tmp_path, encoding, cell):
    content = f"text,label\n{cell},a\n".encode(encoding)
    with collect_notes() as notes:
        assert read(tmp_path, content, encoding=encoding).cells("text")[0] == cell
    assert notes == []


def test_an_assumed_encoding_is_noted_and_a_key_settles_it(tmp_path):
    text = "town,label\nŁódź,a\nKraków,b\n"
    with collect_notes() as notes:
        read(tmp_path, text.encode("cp1250"))
    assert "data.encoding" in notes[0]
    for content in (text.encode("cp1250"), text.encode(), text.encode("utf-16")):
        assert read(tmp_path, content, encoding="cp1250").cells("town")[0] == "Łódź"


def test_a_stray_byte_in_utf8_is_not_passed_over(tmp_path):
    content = "name,label\nJosé,a\n".encode() + b"Ren\xe9e,b\n"
    with collect_notes() as notes:
        read(tmp_path, content)
    assert "data.encoding" in notes[0]
    with pytest.raises(InputError, match=r"line 3\. Set data\.encoding"):
        read(tmp_path, content, encoding="utf-8")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        read(tmp_path, gzip.compress(CLEAN.encode() * 100))
