"""The Compose file's parts fit each other. No test starts its containers."""

import re
import shutil

import yaml

from kvgauge.cli import main
from tests.dashboards.support import promtool
from tests.support.tools import ROOT

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


def mounts(service):
    return {target: ROOT / source for source, target, _ in (each.split(":") for each in SERVICES[service]["volumes"])}


def test_our_services_have_a_build_target_and_flags_that_exist():
    stages = re.findall(r"^FROM \S+ AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert stages[-1] == "sidecar", "a plain build makes the last stage"
    settings = {}
    for service in ("sidecar", "demo"):
        assert SERVICES[service]["build"]["target"] in stages
        command, *flags = SERVICES[service]["command"]
        settings[service] = main.get_command(None, command).make_context(command, flags).params
    assert settings["sidecar"]["push_expect"] == (settings["demo"]["source"],)
    assert settings["demo"]["push"] == f"http://{settings['sidecar']['push_listen_address']}"


def test_the_image_is_built_from_every_package():
    packages = {path.parent.name for path in ROOT.glob("*/py.typed")}
    assert {f"!{name}" for name in packages} <= set((ROOT / ".dockerignore").read_text().split())


def test_prometheus_takes_its_files(tmp_path):
    for target, source in mounts("prometheus").items():
        shutil.copy(source, tmp_path / target.removeprefix("/etc/prometheus/"))
    promtool("check", "config", tmp_path / "prometheus.yml")


def test_grafana_is_given_prometheus_and_the_dashboards():
    files = mounts("grafana")
    sources, boards = (
        yaml.safe_load(files[f"/etc/grafana/provisioning/{kind}/kvgauge.yml"].read_text())
        for kind in ("datasources", "dashboards")
    )
    prometheus = yaml.safe_load(mounts("prometheus")["/etc/prometheus/prometheus.yml"].read_text())
    assert sources["datasources"][0]["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]
    folder, _, home = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].rpartition("/")
    assert boards["providers"][0]["options"]["path"] == folder
    assert (files[folder] / home).is_file()


def test_every_published_port_is_on_loopback():
    assert {port.split(":")[0] for service in SERVICES.values() for port in service.get("ports", ())} == {"127.0.0.1"}
