"""The container images: the sidecar's from the Dockerfile, and the two that a registry would otherwise supply."""

import sys
import tarfile
import tomllib

from tests.node.building import cached, call, debian
from tests.support.tools import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# Debian 12 with Python 3.11, in place of python:3.11-slim.
BASE = "localhost/base:latest"
# It only sleeps. It holds each pod's namespaces, and gives the tests a shell on the node.
BUSYBOX = "localhost/busybox:latest"
# The full name of the chart's default image.
SIDECAR = f"docker.io/library/kvgauge:{PROJECT['project']['version']}"


def _buildah(folder, *arguments):
    """With a store of its own in ``folder``, so that the system's images stay as they are."""
    return call("buildah", f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=overlay", *arguments)


def _export(folder, image, archive):
    _buildah(folder, "push", image, f"oci-archive:{archive}:{image}")


def foundations():
    """The folder with base.tar and busybox.tar, which do not depend on our code."""
    python = ["python3", "python3-venv"]
    without_manuals = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]

    def build(folder):
        work = folder / "work"
        work.mkdir()
        debian(work / "base.tar", python, "--variant=essential", *without_manuals)
        debian(work / "busybox", ["busybox-static"], "--variant=extract")
        call("chroot", work / "busybox", "/bin/busybox", "--install", "-s", "/bin")
        for name, image, files in (("base", BASE, "base.tar"), ("busybox", BUSYBOX, "busybox")):
            container = _buildah(work, "from", "scratch")
            _buildah(work, "add", container, work / files, "/")
            _buildah(work, "config", "--cmd=sleep infinity", "--env=PATH=/usr/bin:/bin", container)
            _buildah(work, "commit", "--rm", container, image)
            _export(work, image, folder / f"{name}.tar")
        call("rm", "-r", work)

    return cached("foundations", [python, without_manuals], build)


def _wheels():
    """What pip installs in the image. The pip here downloads it, since it has this machine's settings."""
    wanted = PROJECT["build-system"]["requires"] + PROJECT["project"]["dependencies"]
    constraints = ROOT / "constraints.txt"

    def build(folder):
        flags = [f"--dest={folder}", f"--constraint={constraints}", "--python-version=3.11", "--only-binary=:all:"]
        call(sys.executable, "-m", "pip", "download", *flags, *wanted)
        (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /mnt\n")

    return cached("wheels", [wanted, constraints.read_text()], build)


def build_sidecar(folder, archive):
    """Build the Dockerfile's default image in ``folder``, write it to ``archive``, and return its id.

    The archive lacks the base's layer. The guest has that already, and would take a minute to read it again.
    """
    base, wheels = foundations() / "base.tar", _wheels()
    _buildah(folder, "pull", f"oci-archive:{base}")
    mounts = [f"--volume={wheels}:/mnt:ro", f"--volume={wheels}/pip.conf:/etc/pip.conf:ro"]
    flags = ["--isolation=chroot", "--pull-never", f"--build-arg=BASE={BASE}", f"--tag={SIDECAR}"]
    _buildah(folder, "build", *flags, *mounts, f"--iidfile={folder}/id", ROOT)
    _export(folder, SIDECAR, folder / "whole.tar")
    with tarfile.open(base) as old, tarfile.open(folder / "whole.tar") as whole, tarfile.open(archive, "w") as new:
        known = {name for name in old.getnames() if name.startswith("blobs/sha256/")}
        for member in whole:
            if member.name not in known:
                new.addfile(member, whole.extractfile(member))
    return (folder / "id").read_text()
