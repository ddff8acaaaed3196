"""The read-only root file systems."""

from tests.node.pods import engine, python_engine


def writable(pod, name, *folders):
    """Those of the folders in which a container can make a file."""
    return pod.execute(name, f"for each in {' '.join(folders)}; do : >$each/file && echo $each; done; true").split()


def test_the_sidecar_serves_every_page_although_it_cannot_write_and_the_engine_has_its_three_folders(install):
    pod = install({"engine": python_engine("counting")})
    pod.wait_until(lambda: pod.metric("kvcache_prefix_query_tokens_total"))
    assert [pod.get(path).status for path in ("/", "/api/v1/status")] == [200, 200]
    assert "Read-only" not in pod.log("kvgauge")

    assert writable(pod, "kvgauge", "/tmp", "/var/tmp") == []
    its_own = ["/tmp", "/dev/shm", "/home/engine"]
    assert writable(pod, "engine", *its_own, "/var/tmp") == its_own


def test_without_the_setting_the_same_folders_are_writable(install):
    loosened = {"securityContext": {"readOnlyRootFilesystem": False}}
    pod = install({"engine": engine("sleep infinity", **loosened), "sidecar": loosened})
    pod.wait_for_state("engine", "running")
    assert writable(pod, "kvgauge", "/tmp", "/var/tmp") == ["/tmp", "/var/tmp"]
    assert writable(pod, "engine", "/var/tmp") == ["/var/tmp"]
