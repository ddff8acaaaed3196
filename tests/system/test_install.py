"""Installed as users install it, in a new environment and away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.sidecar import SidecarProcess
from tests.support.tools import ROOT, tool


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it would be committed."""
    copy, git = tmp_path_factory.mktemp("repository"), tool("git")
    for name in call(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        call(git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def _shared_environment(tmp_path_factory):
    """Both origins install into it in turn, so that the dependencies are unpacked only once."""
    venv.create(folder := tmp_path_factory.mktemp("environment"))
    return folder


@pytest.fixture
def environment(_shared_environment):
    """A virtual environment with neither kvgauge nor the engine's packages."""
    yield _shared_environment
    [packages] = _shared_environment.glob("lib/*/site-packages")
    (packages / "development.pth").unlink(missing_ok=True)
    for folder in packages.glob("kvgauge*"):
        shutil.rmtree(folder)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_serve_works_without_the_engine_extra_and_demo_with_it(origin, repository, environment, tmp_path):
    url = f"git+file://localhost{repository}"
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
        url = next(tmp_path.glob("dist/*.whl")).as_uri()
    install = [sys.executable, "-m", "pip", "--python", environment, "install", "--no-compile"]
    install += ["--constraint", ROOT / "constraints.txt"]
    call(*install, f"kvgauge @ {url}")
    [packages] = environment.glob("lib/*/site-packages")
    assert not {"torch", "numpy", "engine", "tests", "cli"} & {path.name for path in packages.iterdir()}

    kvgauge = environment / "bin/kvgauge"
    with SidecarProcess(program=[kvgauge], cwd=tmp_path) as sidecar:
        assert sidecar.push({"source": "a", "schedule": {"cache_usage": 0.5}}).status == 204
        assert sidecar.scrape().value("kvcache_usage_ratio") == 0.5
        assert "50%" in sidecar.get("/").text
        assert "50%" in call(kvgauge, "doctor", sidecar.web, cwd=tmp_path)
        for command in (["demo"], ["generate", "--model=gpt2", "hello"], ["verify", "gpt2"]):
            refusal = subprocess.run([kvgauge, *command], capture_output=True, text=True, cwd=tmp_path)
            assert (refusal.returncode, "pip install '.[engine]'" in refusal.stderr) == (1, True), refusal.stderr
        refusal = subprocess.run([kvgauge, "serve-model", "gpt2"], capture_output=True, text=True, cwd=tmp_path)
        assert (refusal.returncode, "pip install '.[serve-model]'" in refusal.stderr) == (1, True), refusal.stderr

        # pip finds setuptools and the extra's packages in the development environment, and so unpacks none again.
        (packages / "development.pth").write_text(sysconfig.get_path("purelib"))
        call(*install, "--no-build-isolation", f"kvgauge[serve-model] @ {url}")
        call(kvgauge, "demo", "--tiny", "--duration=1s", f"--push={sidecar.push_url}", cwd=tmp_path)
        assert sidecar.scrape().value("kvcache_tier_bytes", source="demo", tier="device") > 0
    imported = call(environment / "bin/python", "-c", "import kvgauge.reports as r; print(r.__file__)", cwd=tmp_path)
    assert imported.startswith(str(packages))
