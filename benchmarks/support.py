"""Running a benchmark's parts, and printing their results as the docs show them."""

import os
import platform
import sys


def table(head, rows):
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")


def main(*parts):
    named = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(named):
        sys.exit(f"there is no part {min(unknown)}; choose from {', '.join(named)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in sys.argv[1:] or named:
        print(f"\n{name}\n")
        named[name]()
