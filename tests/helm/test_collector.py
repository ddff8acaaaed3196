"""What the chart renders for a collector."""

import json
import re
import shutil

import pytest
import yaml

from tests.support.kubernetes import CHART, EXAMPLE_VALUES, Refused, collector_values, container, expand, render, run

EVERY_PORT = set(range(1, 65536))
ROUTER = {"podSelector": {"matchLabels": {"app": "router"}}}
# The chart runs vLLM with its sidecar, and a collector beside them.
ALL_IN_ONE = EXAMPLE_VALUES["vllm"] | {
    "events": {"upstream": "vllm", "shared": True, "sharedReplay": True},
    "collector": collector_values(selector={"kvgauge": "test-kvgauge"}, withSidecars=True)["collector"],
}


def template_of(objects, name="test-kvgauge-collector"):
    [deployment] = [each for each in objects["Deployment"] if each["metadata"]["name"] == name]
    return deployment["spec"]["template"]


def selects(selector, labels):
    absent = [each["key"] for each in selector.get("matchExpressions", ()) if each["operator"] == "DoesNotExist"]
    return selector["matchLabels"].items() <= labels.items() and not labels.keys() & absent


def open_ports(policies, namespace, labels, protocol="TCP"):
    """The numbered ports on which these policies admit a pod, by the rules of Kubernetes' API reference."""
    ports = set()
    for policy in policies:

        def admits(peer, own=policy["metadata"]["namespace"]):
            name = {"kubernetes.io/metadata.name": namespace}
            there = selects(peer["namespaceSelector"], name) if "namespaceSelector" in peer else namespace == own
            return there and selects(peer["podSelector"], labels)

        for rule in policy["spec"]["ingress"]:
            if not rule.get("from") or any(map(admits, rule["from"])):
                for each in (each for each in rule["ports"] if each["protocol"] == protocol):
                    ports.update(range(each.get("port", 1), each.get("endPort", each.get("port", 65535)) + 1))
    return ports


def test_it_is_one_pod_that_is_replaced_only_once_it_has_gone():
    objects = render(collector_values(namespaces=["a", "b"], port="http", inspectTokens=True, maxBlocks=3_000_000))
    [deployment] = objects["Deployment"]
    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) == (1, {"type": "Recreate"})
    collector = container(template_of(objects), "kvgauge")
    assert collector["args"][3:] == [
        "--discovery.kubernetes.selector=app=vllm,!kvgauge",
        "--discovery.kubernetes.namespace=a",
        "--discovery.kubernetes.namespace=b",
        "--discovery.kubernetes.port=http",
        "--events.max-blocks=3000000",
        "--events.inspect-tokens",
    ]
    assert [collector["resources"][kind]["memory"] for kind in ("requests", "limits")] == ["701Mi", "893Mi"]
    assert "--events.inspect-tokens" not in container(template_of(render(collector_values())), "kvgauge")["args"]


@pytest.mark.parametrize(
    ("ports", "closed"),
    [
        ({}, {5557, 5657}),
        ({"ranks": 3}, {5557, 5558, 5559, 5657, 5658, 5659}),
        ({"eventPort": 10000, "replayPort": 9999}, {9999, 10000}),
        ({"eventPort": 1, "replayPort": 65534, "ranks": 2}, {1, 2, 65534, 65535}),
    ],
)
def test_the_policy_closes_the_event_ports_and_nothing_else(ports, closed):
    values = collector_values(namespaces=["engines"], networkPolicy={"enabled": True, "eventsFrom": [ROUTER], **ports})
    objects = render(values, "-n", "monitoring")
    policies, ours = objects["NetworkPolicy"], template_of(objects)["metadata"]["labels"]
    assert open_ports(policies, "monitoring", ours) == open_ports(policies, "engines", {"app": "router"}) == EVERY_PORT
    for namespace, labels in [("engines", ours), ("monitoring", {"app": "router"}), ("engines", {"app": "vllm"})]:
        assert EVERY_PORT - open_ports(policies, namespace, labels) == closed
    assert open_ports(policies, "any", {}, "UDP") == open_ports(policies, "any", {}, "SCTP") == EVERY_PORT
    [policy] = policies
    assert {"port": 8000, "protocol": "TCP"} in policy["spec"]["ingress"][1]["ports"], "for plugins without endPort"
    assert selects(policy["spec"]["podSelector"], {"app": "vllm"})
    assert not selects(policy["spec"]["podSelector"], {"app": "vllm", "kvgauge": "theirs"})


def test_beside_the_sidecars_policy_it_lets_in_only_the_collector():
    values = json.loads(json.dumps(ALL_IN_ONE)) | {"networkPolicy": {"enabled": True}}
    values["collector"]["networkPolicy"]["otherPorts"] = "unchanged"
    objects = render(values, "-n", "n")
    engine, ours = (template_of(objects, name) for name in ("test-kvgauge", "test-kvgauge-collector"))
    policies = objects["NetworkPolicy"]
    assert [selects(each["spec"]["podSelector"], engine["metadata"]["labels"]) for each in policies] == [True, True]
    assert not any(selects(each["spec"]["podSelector"], ours["metadata"]["labels"]) for each in policies)
    assert open_ports(policies, "n", {}) == {8000, 19840}
    assert open_ports(policies, "n", ours["metadata"]["labels"]) == {8000, 19840, 5557, 5657}
    config = json.loads(expand(container(engine, "engine"))[1]["KV_EVENTS_CONFIG"])
    assert (config["endpoint"], config["replay_endpoint"]) == ("tcp://*:5557", "tcp://*:5657")

    policies = render(values | {"networkPolicy": {"enabled": True, "eventsFrom": [ROUTER]}}, "-n", "n")["NetworkPolicy"]
    assert open_ports(policies, "n", {"app": "router"}) == {8000, 19840, 5557, 5657}


@pytest.mark.parametrize("kind", ["PodMonitor", "ServiceMonitor"])
def test_each_pod_has_one_monitor_and_the_users_relabelings_come_last(kind):
    theirs = {"action": "labeldrop", "regex": "dp_rank"}
    monitors = {"podMonitor": {"enabled": False}, kind[0].lower() + kind[1:]: {"enabled": True}}
    monitors[kind[0].lower() + kind[1:]]["endpoint"] = {"metricRelabelings": [theirs]}
    objects = render(ALL_IN_ONE | monitors)
    for deployment in objects["Deployment"]:
        name, targets = deployment["metadata"]["name"], [deployment["spec"]["template"]["metadata"]["labels"]]
        if kind == "ServiceMonitor":
            services = [each for each in objects["Service"] if each["spec"]["selector"].items() <= targets[0].items()]
            targets = [each["metadata"]["labels"] for each in services]
        [monitor] = [each for each in objects[kind] for labels in targets if selects(each["spec"]["selector"], labels)]
        [endpoint] = monitor["spec"].get("endpoints") or monitor["spec"]["podMetricsEndpoints"]
        assert monitor["metadata"]["name"] == name
        assert len(endpoint["metricRelabelings"]) == (4 if name.endswith("collector") else 1)
        assert endpoint["metricRelabelings"][-1] == theirs


def test_it_takes_the_sidecars_web_config_and_its_own_placement():
    shared = {"sidecar": {"webConfig": {"secretName": "web", "tls": True}}, "pod": {"nodeSelector": {"gpu": "yes"}}}
    template = template_of(render(collector_values(pod={"nodeSelector": {"pool": "system"}}) | shared))
    collector = container(template, "kvgauge")
    [mount], [volume] = collector["volumeMounts"], template["spec"]["volumes"]
    assert f"--web.config.file={mount['mountPath']}/web.yml" in collector["args"]
    assert (volume["name"], volume["secret"]) == (mount["name"], {"secretName": "web"})
    assert {collector[probe]["httpGet"]["scheme"] for probe in ("livenessProbe", "readinessProbe")} == {"HTTPS"}
    assert template["spec"]["nodeSelector"] == {"pool": "system"}


def test_the_longest_name_still_makes_a_service():
    monitors = {"podMonitor": {"enabled": False}, "serviceMonitor": {"enabled": True}}
    for service in render(collector_values() | monitors, release="x" * 53)["Service"]:
        assert re.fullmatch(r"[a-z][-a-z0-9]{,62}", service["metadata"]["name"])


def test_the_values_of_a_release_from_before_the_collector_still_render(tmp_path):
    """``helm upgrade --reuse-values`` takes the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "kvgauge")
    defaults = yaml.safe_load((chart / "values.yaml").read_text())
    del defaults["collector"], defaults["events"]["sharedReplay"]
    (chart / "values.yaml").write_text(yaml.safe_dump(defaults))
    assert render(EXAMPLE_VALUES["vllm"], chart=chart) == render(EXAMPLE_VALUES["vllm"])
    assert "port-forward" in run("helm", "install", "test", chart, "--dry-run=client")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"collector": {"enabled": True}}, "set collector.selector"),
        (collector_values(selector={"app": "a,b"}), "collector.selector"),
        (collector_values(selector={"kvgauge": "a"}), "set collector.withSidecars=true"),
        (collector_values(namespaces=["a", "a"]), "collector.namespaces"),
        (collector_values(port="8000"), "collector.port"),
        (collector_values(port=5657), "5657 is also an event port"),
        (collector_values(networkPolicy={"enabled": True, "replayPort": 65535, "ranks": 2}), "over 65535"),
        (
            collector_values(withSidecars=True) | {"podMonitor": {}, "scrapeAnnotations": {"enabled": True}},
            "use podMonitor or serviceMonitor",
        ),
        (ALL_IN_ONE | {"events": {"upstream": "vllm"}}, "set events.shared=true and"),
        (ALL_IN_ONE | {"events": {"upstream": "vllm", "sharedReplay": True}}, "set events.shared=true too"),
        (ALL_IN_ONE | {"events": ALL_IN_ONE["events"] | {"ranks": 2}}, "would miss some of the engine's event ports"),
        (ALL_IN_ONE | {"networkPolicy": {"enabled": True}}, "otherPorts=unchanged"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, message):
    with pytest.raises(Refused, match=message):
        render(values)
