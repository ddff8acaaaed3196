"""The chart, its examples and its manual on a real API server."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.certificates import Authority
from tests.support.kubernetes import (
    CHART,
    EXAMPLE_VALUES,
    EXAMPLES,
    WITH_SECRETS,
    Cluster,
    Refused,
    container,
    on_free_ports,
    pod_template,
    probe,
    relabel_configs,
    render,
    run,
    start,
)
from tests.support.model_server import client_for, said, save_chat_model
from tests.support.processes import free_port, wait_for
from tests.support.prometheus import Prometheus, job
from tests.support.tools import ROOT, tool
from tests.support.web import request

VARIANTS = {
    "defaults": {},
    "plain-sidecar": {"sidecar": {"native": False}, "scrapeAnnotations": {"enabled": True}},
    "secrets": WITH_SECRETS,
} | EXAMPLE_VALUES


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def stored_template(cluster, namespace):
    [workload] = cluster.get(namespace, "deployments,jobs")["items"]
    return workload["spec"]["template"]


def their_deployment():
    confined = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    pod = {
        "initContainers": [{"name": "download", "image": "theirs", "securityContext": confined}],
        "containers": [{"name": "server", "image": "theirs", "securityContext": confined}],
    }
    labels = {"app": "theirs"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "my-server"}, "spec": spec}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_example_installs_and_its_pod_is_restricted(cluster, name):
    namespace = cluster.namespace(name)
    objects = render(VARIANTS[name], "-n", namespace)
    # Helm lets some faults through that the server finds when it is asked to be strict.
    cluster.create(namespace, *(each for kind in objects.values() for each in kind), dry_run="server")
    notes = cluster.install(namespace, VARIANTS[name]).partition("NOTES:")[2]
    assert f"kubectl --namespace {namespace} " in notes
    assert ("Nothing scrapes it yet" in notes) == (name in ("defaults", "secrets"))
    if name != "monitoring":
        cluster.create_pod(namespace, stored_template(cluster, namespace))


def test_the_server_does_refuse_a_pod_that_is_not_restricted(cluster):
    template = pod_template(render({"sidecar": {"securityContext": {"allowPrivilegeEscalation": True}}}))
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        cluster.create_pod(cluster.namespace("unconfined"), template)


def test_another_chart_takes_the_sidecar_from_the_named_templates(cluster, tmp_path):
    shutil.copytree(CHART, tmp_path / "kvgauge")
    chart = shutil.copytree(EXAMPLES / "own-chart", tmp_path / "examples/own-chart")
    run("helm", "dependency", "update", "--skip-refresh", chart)
    namespace = cluster.namespace("own-chart")
    cluster.install(namespace, chart=chart)
    template = stored_template(cluster, namespace)
    cluster.create_pod(namespace, template)
    assert "--events.bind=vllm=tcp://127.0.0.1:5557" in container(template, "kvgauge")["args"]
    [monitor] = cluster.get(namespace, "podmonitors")["items"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()

    values = {"kvgauge": WITH_SECRETS | {"events": {"upstream": "a"}}}
    cluster.create_pod(namespace, pod_template(render(values, chart=chart)), "with-volumes")


def test_the_patch_adds_the_sidecar_to_a_deployment_and_changes_nothing_else(cluster):
    namespace = cluster.namespace("patched")
    cluster.create(namespace, their_deployment())
    before = stored_template(cluster, namespace)
    cluster.kubectl("patch", "-n", namespace, "deployment", "my-server", "--patch-file", EXAMPLES / "patch.yaml")
    after = stored_template(cluster, namespace)
    cluster.create_pod(namespace, after)
    assert after["spec"]["initContainers"].pop(0)["name"] == "kvgauge"
    assert after["metadata"]["labels"].pop("kvgauge")
    assert after == before


def test_the_manuals_commands_work(cluster, tmp_path):
    """All but those that need Docker, a kubelet or KEDA. A block of YAML that begins with a file's name is saved."""
    namespace = cluster.namespace("inference")
    cluster.create(namespace, their_deployment())
    shutil.copytree(ROOT / "helm", tmp_path / "helm")
    Authority(tmp_path).issue("tls")
    manual = (ROOT / "docs/kubernetes.md").read_text()
    for name, text in re.findall(r"^```yaml\n# (\S+\.ya?ml)\n(.*?)^```", manual, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(text)
    lines = "".join(re.findall(r"^```sh\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)).splitlines()
    script = "\n".join(line for line in lines if not re.search(r"^docker |port-forward|keda\.yaml", line))
    path = os.pathsep.join([*(str(Path(tool(name)).parent) for name in ("helm", "kubectl")), os.environ["PATH"]])
    environment = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(cluster.kubeconfig)}
    result = subprocess.run(["bash", "-euxc", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    pods = {
        each["metadata"]["name"]: each["spec"]["template"] for each in cluster.get(namespace, "deploy,job")["items"]
    }
    collectors = {"llama-kvgauge-collector", "qwen-kvgauge-collector"}
    servers = {"my-server", "demo-kvgauge", "vllm-kvgauge", "chat-kvgauge", "mine", "batch-kvgauge"}
    assert set(pods) == servers | collectors
    assert container(pods["chat-kvgauge"], "engine")["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert {container(each, "kvgauge")["image"].partition(":")[0] for each in pods.values()} == {
        "registry.example.com/kvgauge"
    }
    web_files = {"web.yml", "tls.crt", "tls.key", "ca.crt"}
    [secret] = [each["secret"] for each in pods["vllm-kvgauge"]["spec"]["volumes"] if "secret" in each]
    assert set(cluster.get(namespace, "secret", secret["secretName"])["data"]) == web_files


def test_a_short_job_ends_and_prometheus_finds_its_pod_and_gets_its_last_report(cluster, tmp_path):
    """The test plays the kubelet, and turns the PodMonitor into a scrape job as the operator would."""
    namespace = cluster.namespace("short-job")
    values = on_free_ports(EXAMPLE_VALUES["job"])
    values["engine"]["args"][-1] = "1s"
    values["sidecar"]["extraArgs"] = ["--push.ttl=5m"]  # However long a busy machine takes to send SIGTERM.
    cluster.install(namespace, values)
    template = stored_template(cluster, namespace)
    cluster.create_pod(namespace, template)
    sidecar = container(template, "kvgauge")

    [monitor] = cluster.get(namespace, "podmonitors")["items"]
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    wanted = {f"label_{key}": value for key, value in monitor["spec"]["selector"]["matchLabels"].items()}
    wanted["container_port_name"] = endpoint["port"]
    relabelings = [
        *(
            {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{key}"], "regex": value}
            for key, value in wanted.items()
        ),
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
        *relabel_configs(endpoint["relabelings"]),
    ]
    discovery = {"role": "pod", "kubeconfig_file": str(cluster.kubeconfig), "namespaces": {"names": [namespace]}}
    pods = {"job_name": "pods", "kubernetes_sd_configs": [discovery], "relabel_configs": relabelings}

    with Prometheus(tmp_path, pods) as prometheus, start(sidecar) as process:
        assert process.wait_until(lambda: probe(sidecar, "startupProbe")) == 200
        with start(container(template, "engine"), {"/home/engine": tmp_path}) as engine:
            assert engine.process.wait() == 0, engine.log()
        reports = request("GET", f"http://127.0.0.1:{values['push']['port']}/api/v1/reports").json()
        last_reports = {each["source"]: each["prefix_cache"]["query_tokens"] for each in reports if each["final"]}
        process.process.terminate()
        process.wait_until(lambda: "stopping after the next scrape" in process.log())

        # Only now can Prometheus find the pod: the engine is gone, and the sidecar has been told to stop.
        status = {"status": {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}}
        cluster.kubectl(
            "patch", "-n", namespace, "pod", "pod", "--subresource=status", "--type=merge", "-p", json.dumps(status)
        )
        assert process.process.wait() == 0
        last = 'last_over_time(kvcache_prefix_query_tokens_total{job="kvgauge", namespace="short-job", pod="pod"}[5m])'
        assert {labels["source"]: tokens for labels, tokens in wait_for(lambda: prometheus.query(last))} == last_reports
        assert sum(last_reports.values()) > 0


def test_a_release_that_ran_the_demo_upgrades_to_the_engine_example(cluster):
    namespace = cluster.namespace("upgraded")
    cluster.install(namespace)
    notes = cluster.install(namespace, EXAMPLE_VALUES["engine"], flags=["--server-side=false"])  # As the manual says.
    assert "http://test-kvgauge.upgraded.svc:8000/v1, with no password. Any pod can use it" in notes
    assert cluster.get(namespace, "deployment", "test-kvgauge")["spec"]["strategy"] == {"type": "Recreate"}


def test_the_engine_example_chats_and_after_a_restart_prometheus_sees_hits_from_disk(cluster, tmp_path):
    """The test plays the kubelet. It changes only the model, the ports, and where the mounts are."""
    values, port = on_free_ports(EXAMPLE_VALUES["engine"]), free_port()
    model = values["engine"]["args"][1] = save_chat_model(tmp_path / "model")
    values["engine"]["args"] = [each.replace("--port=8000", f"--port={port}") for each in values["engine"]["args"]]
    values["engine"]["ports"][0]["containerPort"] = port
    namespace = cluster.namespace("chat")
    cluster.install(namespace, values)
    template = stored_template(cluster, namespace)
    engine, sidecar = container(template, "engine"), container(template, "kvgauge")
    question = {"model": model, "messages": said("The keeper counted ships. " * 20), "max_tokens": 8}  # 520 tokens

    def run_pod(name):
        """One pod's life, in which only /data is not new. Returns its answer, and the tokens that it reused."""
        (home := tmp_path / name).mkdir()
        with start(sidecar) as exporter, client_for(port) as client:
            assert exporter.wait_until(lambda: probe(sidecar, "startupProbe")) == 200
            with start(engine, {"/data/": f"{tmp_path}/volume/", "/home/engine": home}) as server:
                assert server.wait_until(lambda: probe(engine, "startupProbe"), timeout=120) == 200
                *chunks, last = client.chat.completions.create(
                    **question, stream=True, stream_options={"include_usage": True}
                )
                assert probe(engine, "readinessProbe") == probe(engine, "livenessProbe") == 200
                assert server.stop() == 0, server.log()
            wait_for(lambda: prometheus.values("up") == [1])  # Its first scrape comes some seconds after it starts.
            assert exporter.stop() == 0
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, last.usage.prompt_tokens_details.cached_tokens

    def most(selector):
        return prometheus.values(f"max_over_time({selector}[10m])")

    from_disk = 'kvcache_prefix_hit_tokens_total{source="engine", tier="disk"}'
    with Prometheus(tmp_path, job(f"127.0.0.1:{values['sidecar']['port']}")) as prometheus:
        answer, reused = run_pod("first")
        wait_for(lambda: most("kvcache_prefix_query_tokens_total") == [520])
        assert (bool(answer), reused, most(from_disk)) == (True, 0, [0])
        assert run_pod("second") == (answer, 512)
        wait_for(lambda: most(from_disk) == [512])
