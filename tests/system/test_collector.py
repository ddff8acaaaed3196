"""The chart's collector on a real API server, with its own service account, and beside sidecars in a real Prometheus.

No kubelet runs. The tests set each pod's status, and run the collector's arguments as a local process.
"""

import contextlib
import json
import time

import pytest
import yaml

from kvgauge.cli.demo.recording import load_recording
from tests.dashboards.support import PANELS, RULE_FILE, queries
from tests.support.fleet import QUICKLY, BindingVllm
from tests.support.kubernetes import (
    Cluster,
    Refused,
    collector_values,
    container,
    on_free_ports,
    probe,
    relabel_configs,
    run,
    start,
)
from tests.support.processes import wait_for
from tests.support.prometheus import Prometheus
from tests.support.sidecar import SidecarProcess
from tests.support.web import Scrape, request

NAME = "test-kvgauge-collector"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


class Release:
    """The example of a collector, installed in ``namespace``. ``kubeconfig`` has its service account's token."""

    def __init__(self, cluster, folder, namespace, **changes):
        self.namespace = cluster.namespace(namespace)
        cluster.install(namespace, on_free_ports(collector_values(port="http", extraArgs=[QUICKLY], **changes)))
        template = cluster.get(namespace, "deployment", NAME)["spec"]["template"]
        cluster.create_pod(namespace, template, "collector")
        self.container = container(template, "kvgauge")
        self.address = f"127.0.0.1:{self.container['ports'][0]['containerPort']}"
        monitors = cluster.get(namespace, "podmonitors")["items"]
        self.endpoints = {each["metadata"]["name"]: each["spec"]["podMetricsEndpoints"][0] for each in monitors}

        config = yaml.safe_load(cluster.kubeconfig.read_text())
        token = cluster.kubectl("create", "token", "-n", namespace, template["spec"]["serviceAccountName"])
        config["users"][0]["user"] = {"token": token.strip()}
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(yaml.safe_dump(config))

    @contextlib.contextmanager
    def running(self):
        with start(self.container, KUBECONFIG=str(self.kubeconfig)) as process:
            assert process.wait_until(lambda: probe(self.container, "readinessProbe")) == 200
            yield process

    def scrape(self):
        return Scrape(request("GET", f"http://{self.address}/metrics").text)

    def kubectl(self, *arguments):
        return run("kubectl", f"--cache-dir={self.kubeconfig.parent / 'cache'}", *arguments, kubeconfig=self.kubeconfig)


def run_pod(cluster, namespace, name, engine, **labels):
    confined = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    ports = [{"name": "http", "containerPort": engine.web.port}]
    spec = {"containers": [{"name": "server", "image": "theirs", "ports": ports, "securityContext": confined}]}
    cluster.create_pod(namespace, {"metadata": {"labels": {"app": "vllm", **labels}}, "spec": spec}, name)
    status = json.dumps({"status": {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}})
    cluster.kubectl("patch", "-n", namespace, "pod", name, "--subresource=status", "--type=merge", "-p", status)


def test_it_follows_pods_that_come_and_go_and_leaves_those_with_a_sidecar_alone(cluster, tmp_path):
    east, west, elsewhere = map(cluster.namespace, ("east", "west", "elsewhere"))
    release = Release(cluster, tmp_path, "following", namespaces=[east, west])
    with BindingVllm() as first, BindingVllm() as second, BindingVllm() as unasked, release.running() as process:

        def follows(*sources):
            up = dict.fromkeys(sources, 1)
            process.wait_until(lambda: release.scrape().by("source", "kvcache_source_up") == up)

        run_pod(cluster, east, "with-sidecar", unasked, kvgauge="theirs")
        run_pod(cluster, east, "router", unasked, app="router")
        run_pod(cluster, elsewhere, "a", unasked)
        run_pod(cluster, east, "a", first)
        follows("east/a")
        run_pod(cluster, west, "a", second)
        follows("east/a", "west/a")
        first.publisher.wait_for_subscriber()
        cluster.kubectl("delete", "-n", east, "pod", "a")
        follows("west/a")
        first.publisher.wait_for_subscriber(leaving=True)
        assert release.scrape().value("kvgauge_discovery_success") == 1
        assert unasked.web.requests == []


def test_its_account_may_list_and_watch_pods_there_and_nothing_more(cluster, tmp_path):
    engines = cluster.namespace("engines")
    release = Release(cluster, tmp_path, "confined", namespaces=[engines])

    def rules(namespace):
        return {
            " ".join(line.split()) for line in release.kubectl("auth", "can-i", "--list", "-n", namespace).splitlines()
        }

    # What it may do in a namespace that the chart never touched is what any account may.
    anyones = rules("default")
    assert not any(line.startswith(("pods", "secrets", "*")) for line in anyones)
    assert (rules(engines) - anyones, rules("confined") - anyones) == ({"pods [] [] [list watch]"}, set())
    with pytest.raises(Refused, match="Forbidden"):
        release.kubectl("get", "pods", "--all-namespaces")


def test_releases_of_one_name_in_two_namespaces_can_share_the_engines_namespace(cluster):
    shared = cluster.namespace("shared")
    for team in ("one", "two"):
        cluster.install(cluster.namespace(team), collector_values(namespaces=[shared], selector={"team": team}))
    assert len(cluster.get(shared, "roles,rolebindings,networkpolicies")["items"]) == 6


def scrape_job(endpoint, namespace, pods):
    """What the operator makes of a monitor's endpoint, for pods at these addresses."""
    return {
        "job_name": f"podMonitor/{next(iter(pods))}",
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": [
            {"targets": [address], "labels": {"namespace": namespace, "pod": pod}} for pod, address in pods.items()
        ],
        "relabel_configs": relabel_configs(endpoint["relabelings"]),
        "metric_relabel_configs": relabel_configs(endpoint.get("metricRelabelings", ())),
    }


@pytest.mark.parametrize("with_sidecars", [True, False])
def test_beside_sidecars_nothing_is_counted_twice(cluster, tmp_path, with_sidecars):
    """The demo's recording of three replicas. All have a sidecar, or only the first, which the collector then skips."""
    namespace = cluster.namespace(f"fleet-{with_sidecars}".lower())
    release = Release(cluster, tmp_path, f"{namespace}-watch", namespaces=[namespace], withSidecars=with_sidecars)
    steps = load_recording()
    with contextlib.ExitStack() as stack:
        stack.enter_context(release.running())
        engines, sidecars = [stack.enter_context(BindingVllm(step.content)) for step in steps[:3]], {}
        for number, engine in enumerate(engines):
            pod, has_sidecar = f"vllm-{number}", with_sidecars or number == 0
            if has_sidecar:
                flags = [f"--upstream=vllm={engine.web.url}", f"--events=vllm={engine.publisher.endpoint}"]
                sidecars[pod] = stack.enter_context(SidecarProcess(*flags, "--upstream.timeout=30s")).address
            run_pod(cluster, namespace, pod, engine, **({"kvgauge": "test-kvgauge"} if has_sidecar else {}))
            for _ in range(1 + with_sidecars):
                engine.publisher.wait_for_subscriber()
        jobs = (
            scrape_job(release.endpoints["test-kvgauge"], namespace, sidecars),
            scrape_job(release.endpoints[NAME], release.namespace, {"collector": release.address}),
        )
        prometheus = stack.enter_context(Prometheus(tmp_path, *jobs, rule_files=[str(RULE_FILE)]))

        def moment(condition):
            # A scrape is stored after the time that it bears, so the latest seconds may yet change.
            past = time.time() - 2
            scraped = f"count(min_over_time(up[3s]) == 1) == {len(sidecars) + 1}"
            return prometheus.query(f"{condition} and on () {scraped}", time=past) and past

        caches = 6 if with_sidecars else 3
        wait_for(lambda: moment(f"count(kvcache_miss_query_tokens_total) == {caches}"), 90)
        for step in steps:
            if isinstance(step.content, str):
                engines[step.replica].web.routes["/metrics"] = step.content
            else:
                engines[step.replica].publisher.send(step.content)
                time.sleep(0.005)  # Roughly in order across the replicas, which is all that this test needs.
        # The recording has 127,782 prompt tokens.
        settled = f"sum(min_over_time(kvcache_miss_query_tokens_total[3s])) == {127782 * caches // 3}"
        end = wait_for(lambda: moment(settled), 90)

        def show(expression):
            return [value for _, value in prometheus.query(expression, time=end)]

        def panel(title, legend, **chosen):
            return show(queries(title, **chosen)[legend])

        assert show("sum(kvcache_prefix_query_tokens_total)") == [127782]
        assert show(f'count by (pod) (kvcache_source_info{{namespace="{namespace}"}})') == [1, 1, 1]
        assert panel("overview/Sources up", "A") == [3]
        assert panel("overview/Sources up", "A", namespace=namespace, pod="vllm-2") == [1]
        assert panel("overview/Pods left out", "A") == [0]
        assert show("count(model:kvcache_prefix_query_tokens:rate5m)") == [1]
        assert show("ALERTS") == []
        assert panel("misses/Replicas that measure each cause", "A").count(3) == 3 + with_sidecars
        assert max(panel("misses/On another replica", "A")) > 0.02
        [looked_up], [tracked] = (panel("misses/Tokens tracked", legend) for legend in ("looked up", "tracked"))
        assert tracked == pytest.approx(looked_up, rel=0.3)  # Their targets were first scraped at different times.

        if with_sidecars:
            theirs = "|".join(sidecars.values())
            for title in (title for title in PANELS if not title.startswith("misses/")):
                for legend in queries(title):
                    alone = sorted(panel(title, legend, instance=theirs))
                    assert sorted(panel(title, legend)) == pytest.approx(alone), title
            for title in ("misses/Prompt tokens by outcome", "misses/Duplicate blocks"):
                for legend in queries(title):
                    alone = sorted(panel(title, legend, instance=release.address))
                    assert alone and sorted(panel(title, legend)) == pytest.approx(alone), title
