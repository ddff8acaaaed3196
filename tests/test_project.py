"""Rules about the repository itself."""

import ast
import sys
import tomllib

import pytest

from tests.generated import GENERATED
from tests.support.tools import ROOT

MAY_IMPORT = {
    "common": set(),
    "reports": {"common"},
    "forecast": {"common"},
    "engine": {"common", "reports", "forecast"},
    "collectors": {"common", "reports", "forecast"},
    "exporter": {"common", "reports", "collectors"},
    "dashboards": {"reports", "collectors"},
    "cli": {"common", "reports", "forecast", "engine", "collectors", "exporter"},
}
HEAVY = {"torch", "transformers", "safetensors", "xxhash", "numpy"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def imports(path):
    """The folders of ours, and the outside packages, that a file imports."""
    package = path.relative_to(ROOT).parts[:-1]
    ours, outside = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            outside |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            outside.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom) and node.level > len(package):
            ours |= {node.module.split(".")[0]} if node.module else {alias.name for alias in node.names}
    return ours - {package[0]}, outside - sys.stdlib_module_names


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    barred = {"kvgauge"} | (set() if folder in ("engine", "cli") else HEAVY)
    barred |= set() if folder in ("exporter", "cli") else {"aiohttp"}
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        ours, outside = imports(path)
        assert (ours - MAY_IMPORT[folder], outside & barred) == (set(), set()), path


def test_every_package_is_installed():
    found = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")}
    assert {".".join(("kvgauge", *path.parts)) for path in found} == set(PROJECT["tool"]["setuptools"]["packages"])


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_file_is_current(name):
    assert (ROOT / name).read_text(encoding="utf-8") == GENERATED[name](), "run: make generate"
