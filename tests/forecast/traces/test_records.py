"""Finding the JSON objects in a file."""

import gzip
import json

import pytest

from kvgauge.forecast.traces.shared import records

OBJECTS = [{"n": number, "text": '}]"\\\u2028é' * number, "list": [{"x": 1.5e3}] * number} for number in range(12)]
LINES = [json.dumps(each, ensure_ascii=False) for each in OBJECTS]
LAYOUTS = {
    "JSON Lines": "\n".join(LINES) + "\n",
    "CRLF and blank lines": "\r\n\r\n".join(LINES),
    "an array on one line": json.dumps(OBJECTS),
    "an array with an item on each line": "[\n" + ",\n".join(LINES) + "\n]\n",
    "an indented array": json.dumps(OBJECTS, indent=2),
    "indented files, joined": "\ufeff".join(json.dumps(each, indent=1) for each in OBJECTS),
}


@pytest.fixture(params=[5, 64, 2**18], autouse=True)
def chunk(request, monkeypatch):
    """Small chunks end at every kind of place."""
    monkeypatch.setattr(records, "_CHUNK", request.param)


def read(tmp_path, content, on_read=lambda count: None):
    (tmp_path / "file").write_bytes(content)
    return list(records.read_records(tmp_path / "file", on_read))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_objects_with_their_lines(tmp_path, layout):
    text, counts = LAYOUTS[layout], []
    content = gzip.compress(text.encode("utf-8-sig"))
    found = read(tmp_path, content, counts.append)
    assert [record.fields for record in found] == OBJECTS
    starts = [text.rindex("{", 0, text.index(f'"n": {each["n"]},')) for each in OBJECTS]
    assert [record.line for record in found] == [text.count("\n", 0, start) + 1 for start in starts]
    assert sum(counts) == len(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": [1,\n', r"line 2: JSON is malformed \(Expecting value\)"),
        ('{"a": 1}\n{"a": "b\n{"a": 1}\n', "line 2: JSON is malformed"),
        ('{\n"a": 1\n"b": 2\n}\n', r"line 1: JSON is malformed \(Expecting ',' delimiter on line 3\)"),
        ('[{"a": 1},\n{"a": 1},', "line 2: the brackets do not match"),
        ("timestamp,tokens\n1,2\n", "line 1: this is not JSON text"),
        ('{"a": ' + "[" * 10_000, "nesting too deep"),
    ],
    ids=["cut short", "open string", "indented", "open array", "CSV", "deep"],
)
def test_a_fault_is_placed(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text.encode())
