"""Discovery of pods on a real API server. No kubelet runs, so the tests set each pod's status themselves."""

import asyncio
import contextlib
import json
import os
import sys

import pytest
import yaml

from kvgauge.exporter.discovery import kubernetes
from tests.support.events import batch, stored, vllm_page
from tests.support.fleet import QUICKLY, BindingVllm, scrape_when, scrape_with, status_of
from tests.support.kubernetes import Cluster
from tests.support.sidecar import SidecarProcess
from tests.support.tools import run
from tests.support.upstream import FakeUpstream

SUCCESS, BLOCKS = "kvgauge_discovery_success", "kvcache_tier_blocks"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


class Collector:
    """A namespace, and a kubeconfig whose service account may do nothing until ``grant`` is called."""

    def __init__(self, cluster, folder, namespace):
        self._cluster, self.namespace, self._token = cluster, namespace, folder / "token"
        self.add_namespace(namespace)
        self.new_account()
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        config["users"][0]["user"] = {"tokenFile": str(self._token)}
        config["contexts"][0]["context"]["namespace"] = namespace
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def add_namespace(self, name):
        self._cluster.kubectl("create", "namespace", name)
        self._cluster.kubectl("create", "serviceaccount", "default", "-n", name)

    def new_account(self):
        """Replace the service account, so that every earlier token is refused."""
        self.kubectl("delete", "serviceaccount", "collector", "--ignore-not-found")
        self.kubectl("create", "serviceaccount", "collector")
        self._token.write_text(self.kubectl("create", "token", "collector"))

    def kubectl(self, *arguments, namespace=None, stdin=None):
        return self._cluster.kubectl("-n", namespace or self.namespace, *arguments, stdin=stdin)

    def grant(self, namespace=None):
        account = f"--serviceaccount={self.namespace}:collector"
        self.kubectl("create", "role", "pods", "--verb=list,watch", "--resource=pods", namespace=namespace)
        self.kubectl("create", "rolebinding", "pods", "--role=pods", account, namespace=namespace)

    def pod(self, name, port, ip="127.0.0.1", phase="Running", app="vllm", port_name="http", namespace=None):
        container = {"name": "engine", "image": "engine", "ports": [{"name": port_name, "containerPort": port}]}
        metadata = {"name": name, "labels": {"app": app}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
        self.kubectl("create", "-f", "-", namespace=namespace, stdin=pod)
        self.set_status(name, ip, phase, namespace)

    def set_status(self, name, ip, phase, namespace=None):
        status = json.dumps({"status": {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}]}})
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", status, namespace=namespace)

    def serve(self, *flags, selector="app in (vllm, sglang),!canary", port="http"):
        flags += (f"--discovery.kubernetes.selector={selector}", f"--discovery.kubernetes.port={port}", QUICKLY)
        return SidecarProcess(*flags, env={"KUBECONFIG": str(self.kubeconfig)})


def test_running_pods_are_followed_as_they_come_and_go(cluster, tmp_path):
    collector = Collector(cluster, tmp_path, "come")
    collector.grant()
    with BindingVllm() as first, BindingVllm(host="127.0.0.2", port=first.web.port) as second:
        port = first.web.port
        collector.pod("a", port)
        collector.pod("other", port, app="router")
        collector.pod("b", port, "127.0.0.2", phase="Pending")
        with collector.serve() as sidecar:
            scrape_with(sidecar, {"come/a": 1})
            collector.set_status("b", "127.0.0.2", "Running")
            for blocks, engine in enumerate((first, second), 1):
                engine.publisher.wait_for_subscriber()
                engine.publisher.send(batch(0, stored(*range(blocks))))
            scrape_when(sidecar, lambda page: page.by("source", BLOCKS) == {"come/a": 1, "come/b": 2})

            collector.set_status("b", "127.0.0.2", "Failed")
            second.publisher.wait_for_subscriber(leaving=True)
            collector.set_status("a", "127.0.0.2", "Running")  # A new sandbox has a new address, and a new engine.
            first.publisher.wait_for_subscriber(leaving=True)
            second.publisher.wait_for_subscriber()
            assert scrape_with(sidecar, {"come/a": 1}).value(BLOCKS) is None

            collector.kubectl("label", "pod", "a", "canary=yes")
            scrape_with(sidecar, {})
            collector.pod("c", port, port_name="web")
            scrape_when(sidecar, lambda page: page.value("kvgauge_discovery_skipped_targets") == 1)
            assert "come/c has no port named http" in status_of(sidecar)["warnings"][0]
            collector.kubectl("delete", "pod", "c")
            page = scrape_when(sidecar, lambda page: page.value("kvgauge_discovery_skipped_targets") == 0)
            assert page.value(SUCCESS, mechanism="kubernetes") == 1
            assert (sidecar.stop(), "level=ERROR" in sidecar.log()) == (0, False)


def test_a_pod_with_an_ipv6_address(cluster, tmp_path):
    collector = Collector(cluster, tmp_path, "six")
    collector.grant()
    with BindingVllm(host="::1") as engine, collector.serve(port=engine.web.port) as sidecar:
        collector.pod("a", 1, "::1")
        engine.publisher.wait_for_subscriber()
        engine.publisher.send(batch(0, stored(1)))
        scrape_when(sidecar, lambda page: page.by("source", BLOCKS) == {"six/a": 1})


def test_a_namespace_that_may_not_be_read_is_named_and_the_others_work(cluster, tmp_path):
    collector = Collector(cluster, tmp_path, "own")
    with FakeUpstream(vllm_page()) as engine:
        for namespace in ("x", "y"):
            collector.add_namespace(namespace)
        for namespace in ("own", "x", "y"):
            collector.pod("a", engine.port, namespace=namespace)
        collector.grant("x")
        with collector.serve(*(f"--discovery.kubernetes.namespace={name}" for name in "xy")) as sidecar:
            scrape_with(sidecar, {"x/a": 1})
            scrape_when(sidecar, lambda page: page.value(SUCCESS) == 0)
            [warning] = status_of(sidecar)["warnings"]
            assert "namespace y is failing" in warning
            assert "grant list and watch on pods" in warning
            collector.grant("y")
            assert scrape_with(sidecar, {"x/a": 1, "y/a": 1}).value(SUCCESS) == 1


def test_a_selector_that_the_api_server_refuses_names_its_flag(cluster, tmp_path):
    collector = Collector(cluster, tmp_path, "selector")
    collector.grant()
    with collector.serve(selector="app: vllm") as sidecar:
        sidecar.wait_until(lambda: "check --discovery.kubernetes.selector" in sidecar.log())
        page = sidecar.scrape()
    assert (page.value(SUCCESS), page.value("kvgauge_discovery_targets")) == (0, None)


def test_an_outage_keeps_the_targets_and_all_that_changed_meanwhile_is_found_with_a_new_token(cluster, tmp_path):
    collector = Collector(cluster, tmp_path, "outage")
    collector.grant()
    with BindingVllm() as engine, FakeUpstream(vllm_page()) as plain, collector.serve() as sidecar:
        collector.pod("reborn", engine.web.port)
        collector.pod("gone", plain.port)
        engine.publisher.wait_for_subscriber()
        scrape_with(sidecar, {"outage/reborn": 1, "outage/gone": 1})
        cluster.api_server.kill()
        frozen = contextlib.ExitStack()
        try:
            page = scrape_when(sidecar, lambda page: page.value(SUCCESS) == 0)
            assert page.by("source", "kvcache_source_up") == {"outage/reborn": 1, "outage/gone": 1}
            assert "The last targets are kept" in sidecar.log()
            frozen.enter_context(sidecar.frozen())  # So that it misses every change, and sees only the outcome.
        finally:
            cluster.resume()
        with frozen:
            collector.new_account()
            collector.kubectl("delete", "pod", "reborn", "gone")
            collector.pod("reborn", engine.web.port)
            collector.pod("new", plain.port)
        assert scrape_with(sidecar, {"outage/reborn": 1, "outage/new": 1}).value(SUCCESS) == 1
        assert sidecar.log().count("following 'outage/reborn'") == 2, "another UID is another engine"


def follow(collector, monkeypatch, steps):
    """Run one discovery in this process, beside the coroutine ``steps``, which is given it and a way to wait."""
    monkeypatch.setenv("KUBECONFIG", str(collector.kubeconfig))
    [discovery] = kubernetes.pod_discoveries("app=vllm", (), 8000)

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.02)

    async def both():
        async with asyncio.timeout(90), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(discovery.run())
            await until(lambda: discovery.engines)
            await steps(discovery, until)
            running.cancel()

    asyncio.run(both())


def test_a_connection_that_goes_silent_is_noticed(cluster, tmp_path, monkeypatch):
    collector = Collector(cluster, tmp_path, "silent")
    collector.grant()
    collector.pod("a", 1)
    monkeypatch.setattr(kubernetes, "LONGEST_SILENCE", 0.5)

    async def steps(discovery, until):
        with cluster.api_server.frozen():
            await until(lambda: discovery.problem)
        assert ("Timeout" in discovery.problem, len(discovery.engines)) == (True, 1)
        await until(lambda: not discovery.problem)

    follow(collector, monkeypatch, steps)


def test_a_position_that_the_api_server_has_forgotten_is_no_failure(cluster, tmp_path, monkeypatch, caplog):
    collector = Collector(cluster, tmp_path, "forgotten")
    collector.grant()
    collector.pod("a", 1)
    watch, versions = kubernetes.AsyncClient.watch, []

    def from_long_ago(client, kind, resource_version, **query):
        versions.append(resource_version)
        return watch(client, kind, resource_version="1", **query)

    monkeypatch.setattr(kubernetes.AsyncClient, "watch", from_long_ago)
    follow(collector, monkeypatch, lambda _, until: until(lambda: len(versions) == 2))
    assert "failing" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "kubeconfig", "message"),
    [
        (["selector=a=b"], None, "no usable Kubernetes configuration"),
        (["selector=a=b"], "users: [token: 'secret", "malformed or incomplete"),
        (["selector=a=b"], "", "malformed or incomplete"),
        pytest.param(["selector=a=b"], "[" * 1000, "malformed or incomplete", id="deep"),
        (["selector= "], None, "such as app=vllm"),
        (["namespace=a"], None, "needs --discovery.kubernetes.selector"),
        (["selector=a=b", "namespace=a,b"], None, "repeat the flag"),
        (["selector=a=b", "port=70000"], None, "is not a port"),
    ],
)
def test_a_bad_setting_names_the_fix(tmp_path, flags, kubeconfig, message):
    if kubeconfig is not None:
        (tmp_path / "config").write_text(kubeconfig)
    flags = ["--web.listen-address=127.0.0.1:0", *(f"--discovery.kubernetes.{flag}" for flag in flags)]
    said = run("serve", *flags, env=os.environ | {"KUBECONFIG": str(tmp_path / "config")}).stderr
    assert (message in said, "secret" in said) == (True, False)


def test_the_client_is_imported_only_for_its_flag(tmp_path):
    (tmp_path / "targets.json").write_text("[]")
    program = (sys.executable, "-X", "importtime", "-m", "kvgauge.cli")
    with SidecarProcess(f"--discovery.file={tmp_path}/targets.json", program=program) as sidecar:
        sidecar.scrape()
        assert ("discovery.file" in sidecar.log(), "lightkube" in sidecar.log()) == (True, False)
