"""A QEMU guest with containerd and a kubelet. The files in root/ set it up."""

import hashlib
import ipaddress
import json
import shutil
import time
import uuid
from pathlib import Path

from tests.node import images
from tests.node.building import cached, call, debian
from tests.support.processes import Process
from tests.support.tools import tool

FILES = Path(__file__).with_name("root")
_NETWORK = json.loads((FILES / "etc/cni/net.d/pods.conflist").read_text())
POD_ADDRESSES = [str(each) for each in ipaddress.ip_network(_NETWORK["plugins"][0]["ipam"]["subnet"]).hosts()]
# Where the guest finds the host's API server. It can reach nothing else outside itself.
API_SERVER = "10.0.2.10:6443"


def kubernetes_program(name):
    """One that was installed together with the API server."""
    return Path(tool("kube-apiserver")).resolve().with_name(name)


def _debian():
    """The packages are only unpacked, since none needs its install scripts here."""
    packages = ["busybox-static", "containerd", "containernetworking-plugins", "coreutils", "dash", "iproute2"]
    packages += ["kmod", "linux-image-cloud-amd64", "mount", "runc"]

    def build(folder):
        debian(folder / "root", packages, "--variant=extract")
        [kernel] = (folder / "root/lib/modules").iterdir()
        call("chroot", folder / "root", "/sbin/depmod", kernel.name)
        (folder / f"root/boot/vmlinuz-{kernel.name}").rename(folder / "kernel")

    return cached("debian", packages, build)


def _make_disk(files, disk, size):
    call("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", files, disk, size)


def _qemu(disk, extras, *options, variables=""):
    """``disk`` is the root, and ``extras`` is mounted at /mnt. One CPU is emulated, so no KVM is needed."""
    machine = ["-accel", "tcg", "-cpu", "Nehalem", "-m", "3G", "-nodefaults", "-no-reboot"]
    # The guest's clock counts a nanosecond for each instruction, so a busy host makes no probe time out. That clock
    # falls behind ours. It starts two hours ahead, so that a certificate made here is already valid there.
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + 7200))
    machine += ["-icount", "shift=0", "-rtc", f"base={start}"]
    console = [
        "-display",
        "none",
        "-chardev",
        "file,id=console,path=/dev/stdout,append=on",
        "-serial",
        "chardev:console",
    ]
    # This kernel has NVMe and ext4 built in, so it starts without an initial RAM disk.
    disks = ["-device", "nvme,serial=disks"]
    for number, file in enumerate((disk, extras), 1):
        disks += ["-drive", f"id=disk{number},file={file},format=raw,if=none,cache=unsafe"]
        disks += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]
    # Go programs set many short timers, and each is costly to emulate. A plain periodic tick serves them in batches.
    faster = "highres=off nohz=off mitigations=off"
    line = f"root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1 {faster} {variables}"
    return [
        "qemu-system-x86_64",
        *machine,
        *console,
        *disks,
        "-kernel",
        _debian() / "kernel",
        "-append",
        line,
        *options,
    ]


def root_disk():
    """The guest's disk after a first start, in which it imported the images that do not depend on our code."""
    system, foundations, kubelet = _debian(), images.foundations(), kubernetes_program("kubelet")

    def build(folder):
        root, extras = folder / "root", folder / "extras"
        call("cp", "--archive", system / "root", root)
        shutil.copytree(FILES, root, dirs_exist_ok=True)
        shutil.copy(kubelet, root / "usr/bin")
        (root / "etc/machine-id").write_text(uuid.uuid4().hex)
        for name in ("dev", "mnt", "proc", "run", "sys", "tmp", "var/log"):
            (root / name).mkdir(parents=True, exist_ok=True)
        _make_disk(root, folder / "disk", "6G")
        _make_disk(foundations, extras, "1G")
        console = call(*_qemu(folder / "disk", extras))
        assert "Power down" in console, console
        call("rm", "-r", root, extras)

    ours = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(FILES.rglob("*")) if file.is_file()]
    # The image's archive leaves out the base's layer, so the disk must hold this very build of it.
    built = [file.stat().st_mtime for file in (system / "kernel", foundations / "base.tar", kubelet)]
    return cached("guest", [ours, built], build) / "disk"


def boot(extras, api_port, kubelet_port, pod_ports):
    """The guest's process. What it writes to its disk is thrown away.

    ``extras`` is a folder with the kubelet's kubeconfig, and images. ``pod_ports`` gives the port on the host's
    loopback that leads to each ``ADDRESS:PORT`` of a pod.
    """
    _make_disk(extras, extras.with_suffix(".disk"), "1G")
    forwarded = pod_ports | {f":{kubelet_port}": kubelet_port}
    network = ["user", "model=virtio-net-pci", "restrict=on", "ipv6=off"]
    network += [f"guestfwd=tcp:{API_SERVER}-cmd:socat STDIO TCP:127.0.0.1:{api_port}"]
    network += [f"hostfwd=tcp:127.0.0.1:{port}-{target}" for target, port in forwarded.items()]
    options = ["-snapshot", "-nic", ",".join(network)]
    return Process(_qemu(root_disk(), extras.with_suffix(".disk"), *options, variables=f"KUBELET_PORT={kubelet_port}"))
