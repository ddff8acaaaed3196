"""Budgets that are a share of what is free."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from kvgauge.engine import CacheConfig, CacheEngine, ConfigError
from kvgauge.engine.tiers import free_space
from tests.engine.faults import block_files
from tests.engine.support import build, feed, tiny, tokens

MIB = 1 << 20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/container\n",
    "cgroup/pod/container/memory.max": "max\n",
    "cgroup/pod/memory.max": f"{40 * MIB}\n",
    "cgroup/pod/memory.current": f"{30 * MIB}\n",
    "cgroup/pod/memory.stat": f"active_file 7\ninactive_file {2 * MIB}\n",
}
# Here the container sees its own cgroup as the root, under the host's name for it.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
    "cgroup/memory/memory.limit_in_bytes": f"{40 * MIB}\n",
    "cgroup/memory/memory.usage_in_bytes": f"{30 * MIB}\n",
    "cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {2 * MIB}\n",
}


def capacities(config, model=None):
    with CacheEngine(model or tiny(), config) as engine:
        return {tier: report.capacity_bytes for tier, report in engine.report().tiers.items()}


@pytest.mark.parametrize(("files", "free"), [({"proc/self/cgroup": "0::/\n"}, 64), (VERSION_2, 12), (VERSION_1, 12)])
def test_a_share_of_memory_keeps_to_the_containers_limit(files, free, monkeypatch, tmp_path):
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   65536 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(free_space, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(free_space, "_CGROUPS", tmp_path / "cgroup")
    config = CacheConfig(device_budget="25%", host_budget=" 12.5 % ", block_tokens=4)
    assert capacities(config) == {"device": free * MIB // 4, "host": free * MIB // 8}


def test_a_share_of_this_machines_memory():
    sizes = capacities(CacheConfig(device_budget="1%", enable_hierarchical_cache=True))
    assert MIB < sizes["device"] == sizes["host"] // 2


def test_a_share_of_the_disk_does_not_shrink_as_it_fills(monkeypatch, tmp_path):
    def usage(_):
        return SimpleNamespace(free=MIB - sum(path.stat().st_size for path in block_files(tmp_path)))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    config = CacheConfig(device_budget="1MiB", disk_budget="50%", disk_path=tmp_path, block_tokens=4)
    for reused in (0, 28):
        with CacheEngine(tiny(), config) as engine:
            assert (feed(engine, tiny(), tokens(30)), engine.report().tiers["disk"].capacity_bytes) == (
                reused,
                MIB // 2,
            )


@pytest.mark.parametrize("share", ["0%", "101%", "-5%", "%", "half%", "5%%", "1e1%", "nan%"])
def test_a_bad_share(share):
    with pytest.raises(ConfigError, match=r"device_budget: .* is not a share: write it like 50%"):
        CacheConfig(device_budget=share)


def test_shares_that_cannot_be_met(monkeypatch, tmp_path):
    with pytest.raises(ConfigError, match="keep their sum within 100%"):
        capacities(CacheConfig(device_budget="60%", host_budget="50%"))
    monkeypatch.setattr(free_space, "_PROC", tmp_path)
    with pytest.raises(ConfigError, match="free memory cannot be read here: give a size"):
        capacities(CacheConfig(device_budget="50%"))


@pytest.mark.gpu
def test_a_share_of_a_gpus_memory():
    model = build().cuda()
    free = torch.cuda.mem_get_info()[0]
    assert capacities(CacheConfig(device_budget="10%"), model)["device"] == pytest.approx(free / 10, rel=0.1)
