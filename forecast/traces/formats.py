"""The formats of traces, and reading files in the one that their content shows."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

from . import aiperf, bailian, dynamo, mooncake, openai, sharegpt, weka
from .shared.context import Blocks, TraceContext
from .shared.records import Record, read_records

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")
# A log may begin with records that are not requests.
_RECORDS_TO_TRY = 100


class TraceFormat(Protocol):
    """What the module of a format defines."""

    def matches(self, fields: dict[str, Any]) -> bool:
        """Whether a record is of this format."""

    def read(self, records: Iterator[Record], context: TraceContext) -> Iterator[Blocks]:
        """The requests in the records of all files, in the order in which the cache meets them."""


#: The first that matches a record is taken, so the more particular come first.
FORMATS: dict[str, TraceFormat] = {
    "dynamo": dynamo,
    "weka": weka,
    "bailian": bailian,
    "mooncake": mooncake,
    "sharegpt": sharegpt,
    "openai": openai,
    "aiperf": aiperf,
}


def read_requests(paths: Sequence[Path], context: TraceContext) -> Iterator[Blocks]:
    """The requests of files and folders that together make one trace. Raises ``ValueError``, naming any bad line."""
    files = [file for path in paths for file in _files(path)]
    records = _all_records(files, context)
    if (first := next(records, None)) and context.format:
        yield from FORMATS[context.format].read(chain([first], records), context)
        if len(files) > 1 and context.format in ("mooncake", "bailian", "aiperf"):
            context.note("The files are read as parts of one trace, so an id means the same in all of them")


def _files(path: Path) -> list[Path]:
    try:
        if str(path) == "-" or not path.is_dir():
            return [path]
        found = sorted(each for each in path.iterdir() if each.name.endswith(_SUFFIXES) and each.name[0] != ".")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise ValueError(f"the folder {path} has no .json or .jsonl file: name the trace's files")
    return found


def _all_records(files: list[Path], context: TraceContext) -> Iterator[Record]:
    """The records of each file in turn. This sets the format from the first file, and holds the others to it."""
    sizes = [file.stat().st_size for file in files if str(file) != "-" and file.is_file()]
    whole, done = sum(sizes) if len(sizes) == len(files) else None, 0

    def on_read(count: int) -> None:
        nonlocal done
        done += count
        context.progress("Reading", done, whole)

    for file in files:
        records = read_records(file, on_read)
        if not context.format_is_named:
            found, tried = _detect(records)
            context.format = context.format or found
            # Which of Mooncake's and AIPerf's it is shows only in later rows.
            if found and found != context.format and {found, context.format} != {"mooncake", "aiperf"}:
                raise ValueError(
                    f"{file} is in the format {found}, and the files before it in {context.format}: "
                    "size each format by itself"
                )
            yield from tried
        yield from records


def _detect(records: Iterator[Record]) -> tuple[str | None, list[Record]]:
    """A file's format, which an empty file does not have, and the records that it took to find it."""
    tried = []
    for record in islice(records, _RECORDS_TO_TRY):
        tried.append(record)
        for name, module in FORMATS.items():
            if module.matches(record.fields):
                return name, tried
    if tried:
        keys = ", ".join(map(repr, islice(tried[0].fields, 12))) or "none"
        raise tried[0].error(
            f"no known format has these fields: {keys}. To show which prompts share a prefix, a record needs block "
            'ids, like {"input_length": 700, "hash_ids": [0, 1]}, or the request\'s `messages` or `prompt`. '
            f"The formats are {', '.join(sorted(FORMATS))}"
        )
    return None, tried
