"""Installing the chart on the node, and watching the pod that comes of it."""

import json
import time
from pathlib import Path

from tests.node import images
from tests.support.processes import wait_for
from tests.support.web import Scrape, request

# Seconds to wait for anything. An emulated CPU is many times slower than a real one, and more so on a busy machine.
PATIENCE = 900
# For bash: it fails unless the sidecar is taking reports.
CONNECT = "echo -n </dev/tcp/127.0.0.1/19841"


def engine(script, **others):
    """Values for an engine container that runs a bash script. The sidecar's image spares us loading PyTorch."""
    return {"image": images.SIDECAR, "command": ["bash", "-c", script], "args": [], **others}


def python_engine(name, before="true", **others):
    """The same for a Python file in engines/, which starts if the bash command ``before`` succeeds."""
    source = Path(__file__).with_name("engines") / f"{name}.py"
    return engine(f'{before} && exec python3 -c "$0"', **others) | {"args": [source.read_text()]}


class RunningPod:
    """The only pod in a namespace. Its containers are ``kvgauge`` and ``engine``."""

    def __init__(self, node, namespace):
        self._node, self._namespace = node, namespace
        [pod] = wait_for(lambda: self._read("pods").json()["items"], what="the pod to be created")
        self.name = pod["metadata"]["name"]

    def _read(self, path):
        return self._node.read(f"/api/v1/namespaces/{self._namespace}/{path}")

    def kubectl(self, *arguments):
        return self._node.kubectl("-n", self._namespace, *arguments)

    def status(self):
        return self._read(f"pods/{self.name}").json()["status"]

    def container(self, name):
        """Its status, which is empty until the kubelet has reported one."""
        status = self.status()
        statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((each for each in statuses if each["name"] == name), {})

    def is_ready(self):
        return any((each["type"], each["status"]) == ("Ready", "True") for each in self.status().get("conditions", ()))

    def events(self):
        return "\n".join(each["message"] for each in self._read("events").json()["items"])

    def wait_until(self, probe):
        """The first true value of ``probe``. It is asked seldom, since the guest needs the CPU."""
        deadline = time.monotonic() + PATIENCE
        while not (result := probe()):
            assert time.monotonic() < deadline, (
                f"still waiting:\n{json.dumps(self.status(), indent=1)}\n{self.events()}"
            )
            time.sleep(1)
        return result

    def wait_for_state(self, name, state):
        """The details of a container's state, once it is ``running``, ``waiting`` or ``terminated``."""
        return self.wait_until(lambda: self.container(name).get("state", {}).get(state))

    def log(self, name):
        return self._read(f"pods/{self.name}/log?container={name}").text

    def execute(self, name, script):
        return self.kubectl("exec", self.name, "-c", name, "--", "bash", "-c", script)

    def in_sidecars_cgroup(self, script):
        """Run a script on the node, in the folder of that cgroup. It uses none of the container's own memory."""
        identity = self.container("kvgauge")["containerID"].removeprefix("containerd://")
        return self._node.shell(f"cd /node/sys/fs/cgroup/kubepods/burstable/*/{identity}; {script}")

    def get(self, path, headers=None, tls=None):
        """The sidecar's answer on the pod's address."""
        port = self._node.forwarded_port(self.wait_until(lambda: self.status().get("podIP")))
        url = f"{'https' if tls else 'http'}://127.0.0.1:{port}{path}"
        return request("GET", url, headers=headers, tls=tls, timeout=PATIENCE)

    def metric(self, name):
        """Its value, or None while it is absent or the sidecar does not listen."""
        try:
            return Scrape(self.get("/metrics").text).value(name)
        except ConnectionError:
            return None
