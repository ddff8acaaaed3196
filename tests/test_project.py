"""Rules about the repository itself."""

import ast
import subprocess
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from tests.generated import GENERATED
from tests.support.tools import ROOT, tool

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
# The parts of a package, lowest layer first. A part may import only from itself and from lower layers.
LAYERS = {
    "engine": [
        "errors hashing interrupts",
        "config layout",
        "tiers",
        "telemetry",
        "blocks",
        "attention prompt_cache",
        "requests",
        "hf",
        "engine",
    ],
    "collectors": [
        "figures page publishers",
        "rows wording",
        "signal",
        "signals",
        "snapshot",
        "adapter diagnosis metrics",
        "adapters events pages registry",
        "sidecar_page upstream",
    ],
    "collectors/events": [
        "counts wire",
        "tracking",
        "agreement forecast residency",
        "run",
        "misses",
        "replica",
        "fleet",
    ],
    "forecast": ["lru_stack model_size recent sampling traces", "changed_prefix curve evictions"],
    "exporter": ["logs settings http discovery", "sources", "commands status", "routes", "app doctor"],
}
# Libraries that only some of the code may import, since each takes time or memory to load.
ONLY_IN = {
    "kvgauge": (),  # Our own imports are relative.
    "aiohttp": ("exporter/",),
    "lightkube": ("exporter/discovery/kubernetes.py",),
    "redis": ("engine/tiers/remote/valkey.py",),
    "lmcache": ("engine/tiers/remote/lmcache.py",),
    "jinja2": ("exporter/status/",),
    **dict.fromkeys(("fastapi", "starlette", "uvicorn"), ("cli/serve_model/",)),
    "transformers": ("cli/", "engine/hf/", "engine/engine.py"),
    **dict.fromkeys(("torch", "safetensors", "xxhash", "numpy"), ("cli/", "engine/")),
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def parsed(*folders):
    """Each file's syntax tree, by its path in the repository."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert paths
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def imports(path, tree):
    """The names of ours that a file imports, as tuples from the top of the repository, and the outside packages."""
    ours, outside = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            outside |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            outside.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            module = (*path.parts[: -node.level], *(node.module.split(".") if node.module else ()))
            ours |= {(*module, alias.name) for alias in node.names}
    return ours, outside


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for path, tree in parsed(package).items():
        ours, outside = imports(path, tree)
        assert {name[0] for name in ours} <= MAY_IMPORT[package] | {package}, path
        assert all(path.as_posix().startswith(ONLY_IN[name]) for name in outside & set(ONLY_IN)), path


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way_inside_a_package(package):
    height = {part: number for number, layer in enumerate(LAYERS[package]) for part in layer.split()}
    files = parsed(package)
    del files[Path(package, "__init__.py")]
    top = Path(package).parts
    assert {path.parts[len(top)].removesuffix(".py") for path in files} == set(height), "give each part a layer"
    for path, tree in files.items():
        part = path.parts[len(top)].removesuffix(".py")
        others = {name[len(top)] for name in imports(path, tree)[0] if name[: len(top)] == top} - {part}
        assert [other for other in others if height[other] >= height[part]] == [], path


def test_no_two_classes_share_a_name():
    nodes = (node for tree in parsed(*MAY_IMPORT, "benchmarks", "tests").values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_module_and_class_has_a_docstring():
    for path, tree in parsed(*MAY_IMPORT).items():
        described = [node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef)]
        assert all(map(ast.get_docstring, described)), path


def test_every_package_is_installed():
    found = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")}
    assert {".".join(("kvgauge", *path.parts)) for path in found} == set(PROJECT["tool"]["setuptools"]["packages"])


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_file_is_current(name):
    assert (ROOT / name).read_text(encoding="utf-8") == GENERATED[name](), "run: make generate"


def test_make_demo_installs_only_the_engine_and_first_says_how_much_that_is(tmp_path):
    planned = subprocess.check_output([tool("make"), "--dry-run", "demo", f"VENV={tmp_path}"], cwd=ROOT, text=True)
    announcement, _, install = planned.partition("pip install")
    assert "MB and PyTorch" in announcement
    assert "'.[engine]'" in install
    assert "dev" not in install.split("\n")[0]
