"""The lines of the report, and printing them."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple


class CheckLine(NamedTuple):
    """One result. A plain measurement has no verdict."""

    verdict: Literal["", "ok", "FAILED", "not measured"]
    text: str


def judged(passed: bool, text: str) -> CheckLine:
    return CheckLine("ok" if passed else "FAILED", text)


def print_report(lines: Iterable[tuple[str, CheckLine]]) -> bool:
    """Print each line as it comes, under its step's title, and return whether none failed."""
    began, last_title, failed = time.monotonic(), None, {}
    for title, line in lines:
        if title != last_title:
            print(last_title := title)
        print(f"  {line.verdict:<12}  {line.text}", flush=True)
        if line.verdict == "FAILED":
            failed[title] = True
    outcome = f"FAILED: {', '.join(failed)}" if failed else "Nothing failed"
    print(f"\n{outcome}. The check took {time.monotonic() - began:.0f} s.")
    return not failed
