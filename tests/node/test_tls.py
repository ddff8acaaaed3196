"""The kubelet's probes, when the sidecar asks everyone else for a client certificate and a password."""

import base64

import bcrypt
import pytest
import yaml

from tests.node.pods import engine
from tests.support.certificates import Authority

PASSWORD = {"Authorization": f"Basic {base64.b64encode(b'prometheus:secret').decode()}"}


@pytest.fixture
def authority(node, namespace, tmp_path):
    """It has signed the certificate in the Secret ``web``."""
    authority = Authority(tmp_path)
    authority.issue("tls")
    files = {"cert_file": "tls.crt", "key_file": "tls.key", "client_ca_file": "ca.crt"}
    config = {
        "tls_server_config": files | {"client_auth_type": "RequireAndVerifyClientCert"},
        "basic_auth_users": {"prometheus": bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()},
    }
    (tmp_path / "web.yml").write_text(yaml.safe_dump(config))
    flags = [f"--from-file={tmp_path / name}" for name in ("web.yml", *files.values())]
    node.kubectl("create", "secret", "generic", "web", "-n", namespace, *flags)
    return authority


def values(tls):
    """With a wait at shutdown, the sidecar has a startup probe too."""
    sidecar = {"webConfig": {"secretName": "web", "tls": tls}, "shutdownWaitSeconds": 1}
    return {"engine": engine("sleep infinity"), "sidecar": sidecar}


def test_both_probes_pass_while_a_scrape_needs_a_certificate_and_a_password(node, install, authority):
    pod = install(values(tls=True))

    def probes(kind, result):
        return node.probe_counts().value("prober_probe_total", pod=pod.name, probe_type=kind, result=result)

    pod.wait_until(lambda: probes("Liveness", "successful") or probes("Liveness", "failed"))
    assert probes("Startup", "successful")
    assert probes("Liveness", "failed") is None
    pod.wait_until(pod.is_ready)

    known = authority.client(*authority.issue("prometheus"))
    assert pod.get("/metrics", PASSWORD, authority.client()).status == 403
    assert pod.get("/metrics", tls=known).status == 401
    assert pod.get("/metrics", PASSWORD, known).status == 200


def test_probes_over_plain_http_do_fail_and_hold_the_engine_back(node, install, authority):
    pod = install(values(tls=False))
    pod.wait_for_state("kvgauge", "running")
    pod.wait_until(lambda: "serves metrics" in pod.log("kvgauge"))
    assert pod.get("/-/ready", tls=authority.client()).status == 200

    def failures():
        return node.probe_counts().value("prober_probe_total", pod=pod.name, probe_type="Startup", result="failed") or 0

    before = failures()
    pod.wait_until(lambda: failures() >= before + 3)
    assert not pod.container("kvgauge")["started"]
    assert "waiting" in pod.container("engine")["state"]
