"""Helm, a real API server on loopback, and enough of a kubelet to run a container's arguments."""

import contextlib
import json
import os
import re
import secrets
import subprocess

import yaml

from tests.support.processes import Process, free_port
from tests.support.tools import KVGAUGE, ROOT, data, tool
from tests.support.web import request

CHART = ROOT / "helm/kvgauge"
EXAMPLES = ROOT / "helm/examples"
EXAMPLE_VALUES = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(EXAMPLES.glob("values/*.yaml"))}
_SECRET = {"name": "upstream", "key": "file"}
WITH_SECRETS = {
    "engine": {"image": "engine"},
    "sidecar": {"webConfig": {"secretName": "web", "tls": True}},
    "upstreams": [{"name": "a", "url": "https://127.0.0.1:8000/metrics", "tokenSecret": _SECRET, "caSecret": _SECRET}],
}


def collector_values(**changes):
    """The example of a collector, with other values under ``collector``."""
    example = EXAMPLE_VALUES["collector"]
    return example | {"collector": example["collector"] | changes}


class Refused(Exception):
    """A program failed; the message is what it said."""


def run(program, *arguments, stdin=None, kubeconfig=os.devnull):
    """Never with the developer's own kubeconfig, so that no test can reach a real cluster."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBERNETES_"))}
    result = subprocess.run(
        [tool(program), *map(str, arguments)],
        input=None if stdin is None else json.dumps(stdin),
        env=environment | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def render(values=None, *flags, release="test", chart=CHART):
    """The chart's objects, as lists by kind."""
    objects = {}
    for each in yaml.safe_load_all(run("helm", "template", release, chart, "-f", "-", *flags, stdin=values or {})):
        if each:
            objects.setdefault(each["kind"], []).append(each)
    return objects


def pod_template(objects):
    [workload] = objects.get("Deployment") or objects["Job"]
    return workload["spec"]["template"]


def container(template, name):
    spec = template["spec"]
    [found] = [each for each in (*spec.get("initContainers", ()), *spec["containers"]) if each["name"] == name]
    return found


def expand(container):
    """A container's arguments and variables, with ``$(NAME)`` and ``$$`` read as a kubelet reads them."""
    variables = {}

    def expanded(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)

    for variable in container.get("env", ()):
        variables[variable["name"]] = expanded(variable["value"])
    return [expanded(argument) for argument in container["args"]], variables


def start(container, folders=None, **environment):
    """One of our containers as a local process. ``folders`` stand in for its mounts, and loopback for the pod."""
    arguments, variables = expand(container)
    loopback = {"listen-address=:": "listen-address=127.0.0.1:", "--host=0.0.0.0": "--host=127.0.0.1"}
    for old, new in (loopback | (folders or {})).items():
        arguments = [argument.replace(old, str(new)) for argument in arguments]
        variables = {name: value.replace(old, str(new)) for name, value in variables.items()}
    return Process([KVGAUGE, *arguments], env=os.environ | variables | environment)


def relabel_configs(relabelings):
    """A monitor's relabelings, as the operator writes them for Prometheus."""
    names = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    return [{names.get(key, key): value for key, value in each.items()} for each in relabelings]


def on_free_ports(values):
    """Every port that the sidecar would listen on or call is moved to one that nobody has."""
    values = json.loads(json.dumps(values))
    for section, key in (("sidecar", "port"), ("push", "port"), ("events", "port"), ("events", "replayPort")):
        values.setdefault(section, {})[key] = free_port()
    for upstream in values.get("upstreams", ()):
        upstream["url"] = f"{upstream['url'].partition(':')[0]}://127.0.0.1:{free_port()}/metrics"
    return values


def probe(container, name, tls=None):
    """The status that a kubelet's probe would get, or None while nothing listens."""
    get = container[name]["httpGet"]
    port = {each["name"]: each["containerPort"] for each in container["ports"]}.get(get["port"], get["port"])
    scheme = get.get("scheme", "HTTP").lower()
    try:
        return request("GET", f"{scheme}://127.0.0.1:{port}{get['path']}", tls=tls).status
    except ConnectionError:
        return None


class Cluster(contextlib.ExitStack):
    """kube-apiserver and etcd, with the Prometheus Operator's CRDs. There is no kubelet, so no Pod ever runs."""

    def __init__(self, folder):
        super().__init__()
        self.kubeconfig = folder / "kubeconfig"
        self._cache = folder / "cache"
        with contextlib.ExitStack() as starting:
            starting.push(self)
            crds = sorted(data("crds").glob("*.yaml"))
            self._start_api_server(folder, self._start_etcd(folder))
            self.kubectl("create", *(f"--filename={crd}" for crd in crds))
            self.kubectl("wait", "--for=condition=Established", "crd", "--all")
            starting.pop_all()

    def _start_etcd(self, folder):
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        self.enter_context(Process([tool("etcd"), *(f"--{name}={value}" for name, value in flags.items())]))
        return client

    def _start_api_server(self, folder, etcd):
        port, token, key = free_port(), secrets.token_hex(16), folder / "accounts.key"
        run("openssl", "genrsa", "-out", key, 2048)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(yaml.safe_dump(config))
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.0.0.0/24",
            "service-account-issuer": server["server"],
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        }
        self._api_command = [tool("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
        self.resume()

    def resume(self):
        """Start ``api_server``, also after a test has stopped it."""
        self.api_server = self.enter_context(Process(self._api_command))
        self.api_server.wait_until(self._ready, timeout=120)

    def _ready(self):
        with contextlib.suppress(Refused):
            return self.kubectl("get", "--raw=/readyz") == "ok"

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", f"--cache-dir={self._cache}", *arguments, stdin=stdin, kubeconfig=self.kubeconfig)

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "-n", namespace, *what, "--output=json"))

    def create(self, namespace, *objects, dry_run="none"):
        """Strictly: an unknown field or a warning is an error."""
        flags = ["--validate=strict", "--warnings-as-errors", f"--dry-run={dry_run}"]
        self.kubectl(
            "create", "-n", namespace, *flags, "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": objects}
        )

    def namespace(self, name):
        """One that enforces Pod Security ``restricted``."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            name,
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
        )
        return name

    def install(self, namespace, values=None, release="test", chart=CHART, flags=()):
        """Helm's output, which ends in the chart's notes."""
        arguments = ["upgrade", "--install", release, chart, "-n", namespace, *flags, "-f", "-"]
        return run("helm", *arguments, stdin=values or {}, kubeconfig=self.kubeconfig)

    def create_pod(self, namespace, template, name="pod"):
        """As a controller would. Only here is Pod Security enforced; a Deployment gets a mere warning."""
        metadata = template["metadata"] | {"name": name}
        self.create(namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
