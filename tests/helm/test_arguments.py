"""The arguments that the chart renders, on the real sidecar."""

import json
import shutil

import pytest
import yaml

from tests.support.certificates import Authority
from tests.support.events import Publisher, recorded
from tests.support.kubernetes import (
    EXAMPLE_VALUES,
    WITH_SECRETS,
    container,
    expand,
    on_free_ports,
    pod_template,
    probe,
    render,
    start,
)
from tests.support.upstream import FakeUpstream
from tests.support.web import Scrape, request

# What a kubelet sets for Services named kvgauge, kvgauge-push and kvgauge-web, in a pod that does not turn that off.
SERVICE_LINKS = {
    f"{service}_{name}": value
    for service in ("KVGAUGE", "KVGAUGE_PUSH", "KVGAUGE_WEB")
    for name, value in {"PORT": "tcp://127.0.0.1:1", "SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "1"}.items()
}


def scrape(sidecar, tls=None):
    url = f"{'https' if tls else 'http'}://127.0.0.1:{sidecar['ports'][0]['containerPort']}/metrics"
    return Scrape(request("GET", url, tls=tls).text)


@pytest.mark.parametrize(("example", "source"), [("defaults", "demo"), ("vllm", "vllm"), ("sglang", "sglang")])
def test_the_sidecar_starts_among_service_variables_and_is_healthy_with_no_engine(example, source):
    sidecar = container(pod_template(render(on_free_ports(EXAMPLE_VALUES.get(example, {})))), "kvgauge")
    with start(sidecar, **SERVICE_LINKS) as process:
        assert process.wait_until(lambda: probe(sidecar, "livenessProbe")) == 200
        page = scrape(sidecar)
    assert page.by("source", "kvcache_source_up") == {source: 0}
    assert not page.find("kvcache_source_last_report_timestamp_seconds"), "KVCacheSourceDown would fire while it loads"


def test_the_secrets_are_mounted_where_the_arguments_look_for_them(tmp_path):
    authority = Authority(tmp_path)
    authority.issue("tls")
    web = {"tls_server_config": {"cert_file": "tls.crt", "key_file": "tls.key"}}
    (tmp_path / "web.yml").write_text(yaml.safe_dump(web))
    (tmp_path / "token").write_text("a-token")
    shutil.copy(authority.file, tmp_path / "ca")
    trusting = authority.client()

    with FakeUpstream(tls=authority.server()).show("vllm-0.32.0", "0-fresh") as engine:
        values = on_free_ports(WITH_SECRETS)
        values["upstreams"][0]["url"] = engine.url
        template = pod_template(render(values))
        sidecar = container(template, "kvgauge")
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        for mount in sidecar["volumeMounts"]:
            folder = tmp_path / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            chosen = [item["path"] for item in volumes[mount["name"]]["secret"].get("items", ())]
            for name in chosen or ("web.yml", "tls.crt", "tls.key"):
                shutil.copy(tmp_path / name, folder)

        with start(sidecar, {"/etc/kvgauge": tmp_path / "etc/kvgauge"}) as process:
            assert process.wait_until(lambda: probe(sidecar, "livenessProbe", trusting)) == 200
            process.wait_until(lambda: scrape(sidecar, trusting).value("kvcache_source_up", source="a") == 1)
        assert {headers["Authorization"] for headers in engine.asked("/metrics")} == {"Bearer a-token"}


@pytest.mark.parametrize(("example", "capture"), [("vllm", "vllm-0.32.0"), ("sglang", "sglang-1.0.1")])
def test_an_engine_that_follows_its_arguments_is_read_and_its_events_arrive(example, capture):
    """The first batches are only to be had from the replay socket."""
    values = on_free_ports(EXAMPLE_VALUES[example])
    [flag] = [each for each in expand(container(pod_template(render(values)), "engine"))[0] if "kv-events" in each]
    endpoint = json.loads(flag.partition("=")[2])["endpoint"]
    with FakeUpstream().show(capture, "1-after-sequential") as engine, Publisher(endpoint, connect=True) as publisher:
        values["upstreams"][0]["url"] = engine.url
        values["events"]["replayPort"] = int(publisher.replay.rpartition(":")[2])
        sidecar = container(pod_template(render(values)), "kvgauge")
        batches = recorded(capture)[:10]
        publisher.history += batches[:5]
        with start(sidecar) as process:
            process.wait_until(lambda: probe(sidecar, "livenessProbe"))
            publisher.wait_for_subscriber()
            publisher.send(*batches[5:])
            process.wait_until(lambda: scrape(sidecar).value("kvgauge_event_batches_total") >= len(batches))
            process.wait_until(lambda: scrape(sidecar).value("kvcache_tier_blocks", source=example, tier="device"))

            engine.routes.clear()
            process.wait_until(lambda: scrape(sidecar).value("kvcache_source_up") == 0)
            assert scrape(sidecar).find("kvcache_source_last_report_timestamp_seconds"), "KVCacheSourceDown needs it"
            assert probe(sidecar, "livenessProbe") == 200
