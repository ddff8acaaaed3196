"""What the chart renders."""

import json
import re

import pytest
import yaml

from kvgauge.cli import main
from kvgauge.common.units import parse_size
from tests.dashboards.support import ALERTS, BOARDS, RULE_FILE
from tests.support.kubernetes import EXAMPLE_VALUES, EXAMPLES, Refused, container, expand, pod_template, render
from tests.support.reports import AWKWARD_NAMES

WORKLOADS = {"defaults": {}} | {name: values for name, values in EXAMPLE_VALUES.items() if "engine" in values}


def settings(container):
    """What our command makes of a container's arguments."""
    (command, *flags), _ = expand(container)
    return main.get_command(None, command).make_context(command, flags).params


def test_with_no_values_it_is_the_demo_and_a_sidecar_that_expects_it():
    objects = render()
    assert list(objects) == ["Deployment"]
    assert "replicas" not in objects["Deployment"][0]["spec"]
    engine, sidecar = (container(pod_template(objects), name) for name in ("engine", "kvgauge"))
    assert (settings(engine)["tiny"], settings(engine)["duration"]) == (True, 0)
    variables = expand(engine)[1]
    assert settings(sidecar)["push_expect"] == (variables["KVGAUGE_SOURCE"],) == ("demo",)
    assert variables["KVGAUGE_PUSH_URL"] == f"http://{settings(sidecar)['push_listen_address']}"


@pytest.mark.parametrize("example", WORKLOADS)
def test_the_sidecar_is_confined_and_cannot_take_the_engine_out_of_service(example):
    template = pod_template(render(WORKLOADS[example]))
    sidecar = container(template, "kvgauge")
    assert (template["spec"]["automountServiceAccountToken"], template["spec"]["enableServiceLinks"]) == (False, False)
    for each in (sidecar, container(template, "engine")):
        assert each["securityContext"]["readOnlyRootFilesystem"]
        assert (set(each["resources"]["requests"]), "memory" in each["resources"]["limits"]) == (
            {"cpu", "memory"},
            True,
        )
    assert [name for name in sidecar if name.endswith("Probe")] == ["livenessProbe"] + ["startupProbe"] * (
        example in ("job", "engine")
    )
    assert settings(sidecar)["push_listen_address"].startswith("127.0.0.1:")
    assert [port["containerPort"] for port in sidecar["ports"]] == [19840]


@pytest.mark.parametrize(
    ("version", "setting", "native"),
    [("1.28.9", "auto", False), ("1.29.0-gke.1", "auto", True), ("1.28.9", True, True), ("1.34.0", False, False)],
)
def test_the_sidecar_is_native_where_the_cluster_has_that(version, setting, native):
    spec = pod_template(render({"sidecar": {"native": setting}}, f"--kube-version={version}"))["spec"]
    found = {
        key: [(each["name"], each.get("restartPolicy")) for each in spec.get(key, ())]
        for key in spec
        if "ontainers" in key
    }
    plain = {"containers": [("engine", None), ("kvgauge", None)]}
    assert found == ({"initContainers": [("kvgauge", "Always")], "containers": [("engine", None)]} if native else plain)


def test_a_job_waits_for_a_scrape_within_its_grace_period_and_is_refused_on_an_old_cluster():
    job = {"workload": {"kind": "Job"}}
    template = pod_template(render(job))
    assert settings(container(template, "kvgauge"))["web_shutdown_wait"] == 60
    assert template["spec"]["terminationGracePeriodSeconds"] == 90
    assert settings(container(template, "engine"))["duration"] > 0
    with pytest.raises(Refused, match=r"Kubernetes 1\.29 or newer"):
        render(job, "--kube-version=1.28.0")


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "$(HOME)", "a$$b", "{{ .Values }}", "no", "007"])
def test_a_name_reaches_both_containers_as_it_was_written(name):
    template = pod_template(render({"push": {"source": name}}))
    assert settings(container(template, "kvgauge"))["push_expect"] == (name,)
    assert expand(container(template, "engine"))[1]["KVGAUGE_SOURCE"] == name


@pytest.mark.parametrize("release", ["007", "a.b", "x" * 53])
def test_a_release_of_any_name_gets_valid_names_and_labels(release):
    for [each, *_] in render(EXAMPLE_VALUES["sglang"], release=release).values():
        assert each["metadata"]["labels"]["app.kubernetes.io/instance"] == release
        assert re.fullmatch(r"[a-z][-a-z0-9]{,63}", each["metadata"]["name"])


def test_the_users_own_variables_mounts_and_resources_win():
    home, shm = {"name": "HOME", "value": "/data"}, {"name": "mine", "mountPath": "/dev/shm"}
    values = {
        "engine": {"image": "e", "env": [home], "volumeMounts": [shm]},
        "pod": {"volumes": [{"name": "mine", "emptyDir": {}}], "labels": {"kvgauge": "other", "team": "a"}},
        "sidecar": {
            "env": [home],
            "resources": {"limits": {"cpu": 1}},
            "image": {"repository": "r/k", "digest": "sha256:" + "0" * 64},
        },
        "workload": {"replicas": 0},
    }
    objects = render(values)
    template = pod_template(objects)
    engine, sidecar = container(template, "engine"), container(template, "kvgauge")
    assert [each for each in engine["env"] if each["name"] == "HOME"] == [home]
    assert [each for each in engine["volumeMounts"] if each["mountPath"] == "/dev/shm"] == [shm]
    assert {each["name"] for each in template["spec"]["volumes"]} == {each["name"] for each in engine["volumeMounts"]}
    assert "args" not in engine
    assert sidecar["env"] == [home]
    assert sidecar["resources"]["limits"] == {"cpu": 1, "memory": "256Mi"}
    assert sidecar["image"] == "r/k:0.1.0@sha256:" + "0" * 64
    assert objects["Deployment"][0]["spec"]["replicas"] == 0
    # But for the label that the selector needs.
    assert {"kvgauge": "test-kvgauge", "team": "a"}.items() <= template["metadata"]["labels"].items()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_events_meet_on_loopback_and_get_their_memory(engine):
    template = pod_template(render(EXAMPLE_VALUES[engine]))
    [flag] = [each for each in expand(container(template, "engine"))[0] if each.startswith("--kv-events-config=")]
    config = json.loads(flag.partition("=")[2])
    switch = {"enable_kv_cache_events": True} if engine == "vllm" else {}
    endpoints = {"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5657"}
    assert config == {"publisher": "zmq"} | endpoints | switch
    sidecar = container(template, "kvgauge")
    assert sidecar["args"][-3:] == [
        f"--events.bind={engine}={config['endpoint']}",
        f"--events.replay={engine}={config['replay_endpoint']}",
        "--events.max-blocks=1000000",
    ]
    assert not settings(sidecar)["push_expect"]
    # 200 MB are 191 MiB.
    assert [sidecar["resources"][kind]["memory"] for kind in ("requests", "limits")] == ["255Mi", "319Mi"]


def test_no_probe_makes_sglang_generate_a_token():
    """Its /health and /health_generate do, and the cache would count each probe as a miss."""
    engine = container(pod_template(render(EXAMPLE_VALUES["sglang"])), "engine")
    assert {probe["httpGet"]["path"] for name, probe in engine.items() if name.endswith("Probe")} == {"/ready"}


def test_shared_events_are_bound_by_the_engine_and_open_only_to_the_router():
    router = [{"podSelector": {"matchLabels": {"app": "router"}}}]
    values = EXAMPLE_VALUES["vllm"] | {"events": {"upstream": "vllm", "shared": True, "ranks": 2}}
    objects = render(values | {"networkPolicy": {"enabled": True, "eventsFrom": router}})
    template = pod_template(objects)
    [flag] = [each for each in expand(container(template, "engine"))[0] if each.startswith("--kv-events-config=")]
    config = json.loads(flag.partition("=")[2])
    assert (config["endpoint"], config["replay_endpoint"]) == ("tcp://*:5557", "tcp://127.0.0.1:5657")
    assert "--events=vllm=tcp://127.0.0.1:5557" in container(template, "kvgauge")["args"]
    [policy] = objects["NetworkPolicy"]
    ports = [{"port": port, "protocol": "TCP"} for port in (5557, 5558)]
    assert policy["spec"]["ingress"][-1] == {"ports": ports, "from": router}


def test_with_tls_the_probes_and_every_way_of_scraping_use_https():
    tls = {"sidecar": {"webConfig": {"secretName": "web", "tls": True}, "shutdownWaitSeconds": 5}}
    template = pod_template(render(tls | {"scrapeAnnotations": {"enabled": True}}))
    sidecar = container(template, "kvgauge")
    assert [sidecar[probe]["httpGet"]["scheme"] for probe in ("livenessProbe", "startupProbe")] == ["HTTPS"] * 2
    annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": "19840", "prometheus.io/scheme": "https"}
    assert annotations.items() <= template["metadata"]["annotations"].items()

    relabeling = {"action": "replace", "targetLabel": "team", "replacement": "a"}
    monitor = {"enabled": True, "endpoint": {"tlsConfig": {"serverName": "k"}, "relabelings": [relabeling]}}
    [pods] = render(tls | {"podMonitor": monitor})["PodMonitor"]
    [services] = render(tls | {"serviceMonitor": monitor})["ServiceMonitor"]
    [endpoint] = pods["spec"]["podMetricsEndpoints"]
    assert services["spec"]["endpoints"] == [endpoint]
    assert (endpoint["scheme"], endpoint["tlsConfig"]) == ("https", {"serverName": "k"})
    assert [each["targetLabel"] for each in endpoint["relabelings"]] == ["job", "team"]


def test_the_service_monitor_selects_the_sidecars_service_alone_and_unready_pods_too():
    objects = render(EXAMPLE_VALUES["sglang"])
    selector = objects["ServiceMonitor"][0]["spec"]["selector"]["matchLabels"]
    [service] = [each for each in objects["Service"] if selector.items() <= each["metadata"]["labels"].items()]
    assert service["spec"]["ports"] == [{"name": "kvgauge", "port": 19840, "targetPort": 19840}]
    assert service["spec"]["publishNotReadyAddresses"]
    for each in objects["Service"]:
        assert each["spec"]["selector"].items() <= pod_template(objects)["metadata"]["labels"].items()


@pytest.mark.parametrize("gpu", [False, True])
def test_the_engine_example_serves_on_its_port_and_keeps_its_files_on_the_volume(gpu):
    objects = render({}, "-f", EXAMPLES / "values/engine.yaml", *(["-f", EXAMPLES / "engine-gpu.yaml"] * gpu))
    template = pod_template(objects)
    engine, sidecar = container(template, "engine"), container(template, "kvgauge")
    given, variables = settings(engine), expand(engine)[1]
    assert (engine["image"], given["host"]) == ("kvgauge-engine:0.1.0", "0.0.0.0")
    assert ("nvidia.com/gpu" in engine["resources"]["limits"]) == gpu
    assert settings(sidecar)["push_expect"] == (variables["KVGAUGE_SOURCE"],) == ("engine",)

    [service], [policy], [claim] = (objects[kind] for kind in ("Service", "NetworkPolicy", "PersistentVolumeClaim"))
    assert engine["ports"] == [{"name": "http", "containerPort": given["port"]}]
    assert service["spec"]["ports"][0]["port"] == policy["spec"]["ingress"][1]["ports"][0]["port"] == given["port"]

    volume = {"name": "engine-data", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert volume in template["spec"]["volumes"]
    assert {"name": "engine-data", "mountPath": "/data"} in engine["volumeMounts"]
    assert given["disk_path"].startswith("/data/")
    assert variables["HF_HOME"].startswith("/data/")
    assert given["disk_budget"] < parse_size(claim["spec"]["resources"]["requests"]["storage"] + "B")
    assert objects["Deployment"][0]["spec"]["strategy"] == {"type": "Recreate"}
    waits = given["shutdown_timeout"] + settings(sidecar)["web_shutdown_wait"]
    assert template["spec"]["terminationGracePeriodSeconds"] >= waits + 30


def test_the_volume_may_be_of_another_class_or_a_claim_of_the_users_own():
    chosen = {"enabled": True, "size": "1Ti", "storageClassName": "fast", "accessMode": "ReadWriteOncePod"}
    assert render({"persistence": chosen})["PersistentVolumeClaim"][0]["spec"] == {
        "accessModes": ["ReadWriteOncePod"],
        "storageClassName": "fast",
        "resources": {"requests": {"storage": "1Ti"}},
    }
    objects = render({"persistence": {"enabled": True, "existingClaim": "mine"}})
    assert list(objects) == ["Deployment"]
    assert pod_template(objects)["spec"]["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "mine"}


def test_the_values_of_a_release_from_before_persistence_still_render():
    assert render({"persistence": None}) == render()


def test_the_network_policy_opens_the_metrics_and_the_engine_and_nothing_else():
    monitoring = [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]
    values = EXAMPLE_VALUES["vllm"] | {"networkPolicy": {"enabled": True, "metricsFrom": monitoring}}
    assert render(values)["NetworkPolicy"][0]["spec"]["ingress"] == [
        {"ports": [{"port": 19840, "protocol": "TCP"}], "from": monitoring},
        {"ports": [{"port": 8000, "protocol": "TCP"}]},
    ]


def test_the_rules_and_dashboards_arrive_unchanged():
    objects = render(EXAMPLE_VALUES["monitoring"])
    assert set(objects) == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    assert objects["PrometheusRule"][0]["spec"] == yaml.safe_load(RULE_FILE.read_text())
    files = {name: json.loads(text) for each in objects["ConfigMap"] for name, text in each["data"].items()}
    assert files == {f"kvgauge-{name}.json": board for name, board in BOARDS.items()}


def test_alerts_can_be_left_out():
    [rule] = render({"prometheusRule": {"enabled": True, "disabledAlerts": ALERTS[:-1]}})["PrometheusRule"]
    records, alerts = (group["rules"] for group in rule["spec"]["groups"])
    assert (len(records), [each["alert"] for each in alerts]) == (5, ALERTS[-1:])


def test_the_patch_adds_the_charts_own_sidecar_and_the_label_that_is_monitored():
    patch = yaml.safe_load((EXAMPLES / "patch.yaml").read_text())["spec"]["template"]
    values = {"engine": {"image": "e"}, "upstreams": [{"name": "main", "url": "http://127.0.0.1:8000/metrics"}]}
    assert patch["spec"] == {"initContainers": pod_template(render(values))["spec"]["initContainers"]}
    [monitor] = render(EXAMPLE_VALUES["monitoring"])["PodMonitor"]
    assert monitor["spec"]["selector"]["matchLabels"] == patch["metadata"]["labels"]


def test_the_keda_example_scales_the_vllm_example():
    [deployment] = render(EXAMPLE_VALUES["vllm"], release="vllm")["Deployment"]
    spec = yaml.safe_load((EXAMPLES / "keda.yaml").read_text())["spec"]
    assert spec["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
