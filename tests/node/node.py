"""A cluster of one node: the control plane runs here on loopback, and the kubelet in the guest."""

import contextlib
import shutil
import ssl

import yaml

from tests.node import guest, images
from tests.support.kubernetes import Cluster
from tests.support.processes import Process, free_port
from tests.support.web import Scrape, request

SIDECAR_PORT = 19840
CONTROLLERS = ("deployment", "replicaset", "job", "garbage-collector")


class Node(Cluster):
    """It has the sidecar's image, built from this checkout, whose id is ``image_id``."""

    def __init__(self, folder):
        extras = folder / "extras"
        extras.mkdir()
        self.image_id = images.build_sidecar(folder, extras / "sidecar.tar")
        shutil.rmtree(folder / "store")
        super().__init__(folder)
        with contextlib.ExitStack() as starting:
            starting.push(self)
            self._start_controllers()
            self._start_guest(extras)
            self._start_shell()
            starting.pop_all()

    def _start_controllers(self):
        flags = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        controllers = "--controllers=" + ",".join(f"{name}-controller" for name in CONTROLLERS)
        self.enter_context(Process([guest.kubernetes_program("kube-controller-manager"), *flags, controllers]))
        self.enter_context(Process([guest.kubernetes_program("kube-scheduler"), *flags]))

    def _start_guest(self, extras):
        config = yaml.safe_load(self.kubeconfig.read_text())
        server = config["clusters"][0]["cluster"]
        api_port = server["server"].rpartition(":")[2]
        shutil.copy(server["certificate-authority"], extras / "ca.crt")
        server |= {"server": f"https://{guest.API_SERVER}", "certificate-authority": "ca.crt"}
        server["tls-server-name"] = "kubernetes"
        (extras / "kubeconfig").write_text(yaml.safe_dump(config))

        self._kubelet_port = free_port()
        self._pod_ports = {f"{address}:{SIDECAR_PORT}": free_port() for address in guest.POD_ADDRESSES}
        qemu = self.enter_context(guest.boot(extras, api_port, self._kubelet_port, self._pod_ports))
        qemu.wait_until(lambda: "Successfully registered node" in qemu.log(), timeout=900)
        self.kubectl("wait", "--for=condition=Ready", "node/localhost", "--timeout=5m")
        # The controller that would lift this is off: it would also evict the pods of a node that is merely slow.
        self.kubectl("taint", "node", "localhost", "node.kubernetes.io/not-ready-")

    def _start_shell(self):
        shell = {"name": "shell", "image": images.BUSYBOX, "imagePullPolicy": "Never"}
        shell["volumeMounts"] = [{"name": "node", "mountPath": "/node"}]
        spec = {"hostPID": True, "automountServiceAccountToken": False, "containers": [shell]}
        spec["volumes"] = [{"name": "node", "hostPath": {"path": "/"}}]
        self.kubectl("create", "serviceaccount", "default", "-n", "default")
        self.create_pod("default", {"metadata": {}, "spec": spec}, "shell")
        self.kubectl("wait", "-n", "default", "--for=condition=Ready", "pod/shell", "--timeout=5m")

    def read(self, path):
        """The API server's answer. Polling with kubectl would take much of the CPU that the guest needs."""
        config = yaml.safe_load(self.kubeconfig.read_text())
        server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cafile=server["certificate-authority"])
        return request("GET", server["server"] + path, headers={"Authorization": f"Bearer {user['token']}"}, tls=tls)

    def shell(self, script):
        """What a script prints, as root, among the node's processes and with its files in /node."""
        return self.kubectl("exec", "-n", "default", "shell", "--", "sh", "-ec", script)

    def forwarded_port(self, pod_address):
        """The port on loopback that leads to a pod's sidecar, from outside the pod as Prometheus would come."""
        return self._pod_ports[f"{pod_address}:{SIDECAR_PORT}"]

    def probe_counts(self):
        """The kubelet's own counts of the probes that it has made."""
        self_signed = ssl.create_default_context()
        self_signed.check_hostname, self_signed.verify_mode = False, ssl.CERT_NONE
        return Scrape(request("GET", f"https://127.0.0.1:{self._kubelet_port}/metrics/probes", tls=self_signed).text)
