"""Running the programs that build things, and keeping what takes long to build in build/node."""

import hashlib
import shutil
import subprocess
import time

from tests.support.tools import ROOT

BUILD = ROOT / "build/node"


def call(*command):
    """The output of a program that must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def cached(name, inputs, build):
    """A folder that ``build`` has filled. It is built again only when ``inputs`` change."""
    folder = BUILD / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    if not folder.exists():
        for stale in BUILD.glob(f"{name}-*"):
            shutil.rmtree(stale)
        began, unfinished = time.monotonic(), BUILD / f"{name}-unfinished"
        unfinished.mkdir(parents=True)
        build(unfinished)
        unfinished.rename(folder)
        print(f"Built {folder.relative_to(ROOT)} in {time.monotonic() - began:.0f} s.")
    return folder


def debian(target, packages, *options):
    """Put Debian 12 packages into a folder or a tar file. They come from where this system gets its own."""
    mirror = call("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").splitlines()[0]
    call("mmdebstrap", f"--include={','.join(packages)}", *options, "bookworm", target, f"deb {mirror} bookworm main")
