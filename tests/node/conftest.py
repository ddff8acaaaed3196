"""One node for all of these tests, and a namespace for each."""

import itertools
import os
import platform
import shutil
import time

import pytest

from tests.node import guest
from tests.node.node import Node
from tests.node.pods import RunningPod

# The programs that .ci/install-tools does not install, and their Debian packages.
PACKAGES = {
    "buildah": "buildah",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "qemu-system-x86_64": "qemu-system-x86",
    "socat": "socat",
}
_numbers = itertools.count()


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    if os.geteuid() != 0 or platform.machine() != "x86_64" or not shutil.which("apt-get"):
        pytest.exit("make test-node builds root file systems, so it needs to run as root, on Debian for x86-64", 1)
    if lacking := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        pytest.exit(f"make test-node needs more programs: run apt-get install {' '.join(lacking)}", 1)
    guest.root_disk()
    began = time.monotonic()
    with Node(tmp_path_factory.mktemp("node")) as node:
        print(f"Built the image and started the node in {time.monotonic() - began:.0f} s.")
        yield node


@pytest.fixture
def namespace(node):
    """It enforces the ``restricted`` level. Its pods end with the test, since the node has one slow CPU."""
    name = node.namespace(f"test-{next(_numbers)}")
    yield name
    node.kubectl("delete", "-n", name, "deployments,replicasets,jobs", "--all", "--cascade=orphan")
    node.kubectl("delete", "-n", name, "pods", "--all", "--grace-period=1", "--wait=false")


@pytest.fixture
def install(node, namespace):
    """Installs the chart with Helm, and gives the pod exactly as the controllers make it."""

    def install(values):
        node.install(namespace, values)
        return RunningPod(node, namespace)

    return install
