"""The Dockerfile's image, with none of the chart's settings."""

from tests.node import images
from tests.node.pods import RunningPod


def bare_pod(node, namespace, image):
    """It names no user and no arguments, so both are the image's."""
    confined = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "kvgauge", "image": image, "imagePullPolicy": "Never", "securityContext": confined}
    spec = {"automountServiceAccountToken": False, "containers": [container]}
    node.create_pod(namespace, {"metadata": {}, "spec": spec})
    return RunningPod(node, namespace)


def test_the_image_serves_as_its_own_user_and_has_neither_pip_nor_pytorch(node, namespace):
    pod = bare_pod(node, namespace, images.SIDECAR)
    assert pod.wait_until(lambda: pod.metric("kvgauge_build_info")) == 1
    assert pod.container("kvgauge")["imageID"] == node.image_id
    user, *installed = pod.execute("kvgauge", "stat -c %u /proc/1; ls /opt/kvgauge/lib/*/site-packages").split()
    assert (user, {"kvgauge", "pip", "torch"} & set(installed)) == ("65532", {"kvgauge"})


def test_the_kubelet_does_refuse_the_base_image_whose_user_is_root(node, namespace):
    pod = bare_pod(node, namespace, images.BASE)
    pod.wait_until(lambda: "image will run as root" in pod.events())
    assert "waiting" in pod.container("kvgauge")["state"]
