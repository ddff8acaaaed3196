"""Text files as people save them."""

import codecs
import tracemalloc

import pytest

from kvgauge.common.files import decode_text, read_text, to_utf8

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.mark.parametrize("text", ["", "a", "缓存\nOù?\n"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", MARKS)
def test_every_unicode_encoding_and_line_end_reads_the_same(encoding, ending, text, tmp_path):
    (tmp_path / "file").write_bytes(MARKS[encoding] + text.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_a_body_keeps_its_line_ends():
    assert decode_text("é\rb\r\n".encode()) == "é\rb\r\n"


def test_a_large_body_is_converted_without_becoming_one_string():
    body = "😀".encode() + b"a" * 2**22 + b"\xe9"  # As one string, this would take four bytes for each character.
    tracemalloc.start()
    try:
        assert to_utf8(body) == body
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(body)
    finally:
        tracemalloc.stop()


def test_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "file").write_bytes(b"plain\n" * 5000 + "café\n".encode("cp1252"))
    with pytest.raises(ValueError, match="file: line 5001 is not UTF-8 text: save it as UTF-8"):
        read_text(tmp_path / "file")
