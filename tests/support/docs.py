"""Following the docs' examples."""

import re
import shutil

from tests.support.tools import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def example_file(page, folder):
    """The path and the text of a page's example of a new file in ``folder``. Its first line names the path."""
    [source] = [block for block in blocks(page, "python") if block.startswith(f"# {folder}/")]
    return source.partition("\n")[0].removeprefix("# "), source


def copy_source(folder):
    """A copy to add files to. ``python -m kvgauge.cli`` runs it when started in ``folder``."""
    for package in ("cli", "collectors", "common", "engine", "exporter", "forecast", "reports"):
        shutil.copytree(ROOT / package, folder / "kvgauge" / package)
    return folder / "kvgauge"


def edit(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
