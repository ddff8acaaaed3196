"""Fuzzing targets for discovery files, kubeconfigs and the API server's answers. None of them opens a connection.

Whatever arrives, it is refused with a message, or every engine has a usable name and address.
"""

import asyncio
import contextlib
import json
import os
from functools import partial
from unittest import mock

import httpx2
from lightkube import AsyncClient, KubeConfig

from kvgauge.exporter.discovery import kubernetes
from kvgauge.exporter.discovery.file import FileDiscovery
from kvgauge.reports import Report, decode, encode

_GROUPS = [
    {"targets": ["localhost:8000", "[::1]:8001"]},
    {"targets": ["127.0.0.1:8002"], "labels": {"source": "old", "events": "5557", "events_replay": "tcp://*:5657"}},
    {"targets": ["localhost:8003"], "labels": {"__scheme__": "https", "__metrics_path__": "/a/b", "events": "ipc://a"}},
]
_YAML = b"""\
- targets: ["localhost:8000", "localhost:8001"]
- targets:
    - localhost:8002
  labels: {source: old-vllm, events: 5557, events_replay: 5657, __scheme__: https, __metrics_path__: /a}
"""
_KUBECONFIG = {
    "current-context": "here",
    "contexts": [{"name": "here", "context": {"cluster": "one", "user": "me", "namespace": "models"}}],
    "clusters": [{"name": "one", "cluster": {"server": "http://127.0.0.1:1", "insecure-skip-tls-verify": True}}],
    "users": [{"name": "me", "user": {"token": "secret"}}],
}


def _check(engines):
    for engine in engines:
        assert decode(encode(Report(source=engine.source))).report.source == engine.source
        assert engine.url.host_subcomponent
        assert 0 < engine.url.port < 65536
        assert f"{engine.events}{engine.events_replay}".encode()
    return True


@contextlib.contextmanager
def _files(name, seed, folder):
    def read(data):
        (folder / name).write_bytes(data)
        try:
            engines = FileDiscovery(folder / name).engines
        except ValueError as error:
            assert name in str(error)
            return False
        return _check(engines)

    yield read, [seed]


@contextlib.contextmanager
def _kubeconfigs(folder):
    def read(data):
        (folder / "config").write_bytes(data)
        try:
            return bool(kubernetes.pod_discoveries("app=vllm", [], 8000))
        except ValueError as error:
            assert "KUBECONFIG" in str(error)
            return False

    with mock.patch.dict(os.environ, KUBECONFIG=str(folder / "config")):
        yield read, [json.dumps(_KUBECONFIG).encode()]


@contextlib.contextmanager
def _api_answers(_folder):
    """The first line answers the list of pods, and the others the watch. A third request is told to list again."""
    config = KubeConfig.from_dict(_KUBECONFIG)

    async def follow(data):
        answers, discovery = data.split(b"\n", 1), kubernetes.PodDiscovery("app=vllm", "models", "http")
        answer = lambda _: httpx2.Response(200, content=answers.pop(0)) if answers else httpx2.Response(410)  # noqa: E731
        client = AsyncClient(config, transport=httpx2.MockTransport(answer), trust_env=False)
        with (
            mock.patch.object(kubernetes, "_connect", return_value=client),
            mock.patch.object(asyncio, "sleep", side_effect=InterruptedError),  # The wait before it lists again.
            contextlib.suppress(InterruptedError),
        ):
            await discovery.run()
        assert discovery.problem is None or "the API server" in discovery.problem, discovery.problem
        return _check(discovery.engines or ()) and not (discovery.problem or discovery.unusable)

    def pod(name, address):
        return {
            "metadata": {"name": name, "namespace": "models", "uid": name, "resourceVersion": "2"},
            "spec": {"containers": [{"name": "vllm", "ports": [{"name": "http", "containerPort": 8000}]}]},
            "status": {"podIP": address},
        }

    lines = [
        {"metadata": {"resourceVersion": "1"}, "items": [pod("a", "127.0.0.1")]},
        {"type": "ADDED", "object": pod("b", "::1")},
        {"type": "DELETED", "object": pod("a", "127.0.0.1")},
    ]
    with asyncio.Runner() as runner:
        yield lambda data: runner.run(follow(data)), ["\n".join(map(json.dumps, lines)).encode()]


TARGETS = {
    "discovery-json": partial(_files, "targets.json", json.dumps(_GROUPS).encode()),
    "discovery-yaml": partial(_files, "targets.yml", _YAML),
    "kubeconfig": _kubeconfigs,
    "kubernetes-api": _api_answers,
}
