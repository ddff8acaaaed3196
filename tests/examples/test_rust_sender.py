"""The Rust example, built offline from Debian's crates, against a real sidecar."""

import csv
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import Process, closed_port
from tests.support.sidecar import SidecarProcess
from tests.support.tools import ROOT, missing, tool

REGISTRY = Path("/usr/share/cargo/registry")
with (ROOT / "tests/collectors/metrics/residency-fields.tsv").open() as table:
    FIELDS = [row for row in csv.DictReader(table, delimiter="\t") if row["metric"]]
PLACE = {row["field"]: place for place, row in enumerate(FIELDS)}


def filled_source():
    """Rust that gives every field a value of its own, so that one which is lost or added up wrongly shows."""

    def values(rows):
        for name in (row["field"] for row in rows):
            number = f"base.saturating_add({PLACE[name]})"
            if name == "transfer_wait":
                yield f"{name}: Duration::from_secs({number}),"
            else:
                yield f"{name}: ({number}{' as usize' * (name in ('queue_capacity', 'queue_peak_occupancy'))}).into(),"

    of_a_layer = "".join(values(row for row in FIELDS if row["per_layer"] == "yes"))
    return f"""fn report(base: u64, layers: usize) -> CacheResidencyReport {{
        let stats = CacheLayerResidencyStats {{ {of_a_layer} }};
        let row = |global_layer| CacheLayerResidencyReport {{ global_layer, stats: stats.clone() }};
        let per_layer = (0..layers).map(row).collect();
        CacheResidencyReport {{ per_layer, per_layer_overflow: stats, {"".join(values(FIELDS))} }}
    }}"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder with the example's program and the test's driver. They are built in a copy of the crate."""
    for crate in ("serde_json", "ureq"):
        if not any(REGISTRY.glob(f"{crate}-*")):
            missing(f"Debian's package of {crate} is not installed: .ci/install-tools installs it")
    crate = shutil.copytree(
        ROOT / "examples/rust-sender",
        tmp_path_factory.mktemp("rust") / "crate",
        ignore=shutil.ignore_patterns("target", "Cargo.lock"),
    )
    (crate / "src/bin").mkdir()
    shutil.copy(Path(__file__).with_name("driver.rs"), crate / "src/bin")
    (crate / "src/filled.rs").write_text(filled_source())
    (crate / ".cargo").mkdir()
    (crate / ".cargo/config.toml").write_text(
        f'source.crates-io.replace-with = "debian"\nsource.debian.directory = "{REGISTRY}"\nprofile.dev.debug = false\n'
    )
    command = [tool("cargo"), "build", "--offline", "--target-dir", "target"]
    result = subprocess.run(command, cwd=crate, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--> src/" not in result.stderr, "the compiler warns of the example"
    return crate / "target/debug"


class RustDriver(Process):
    def __init__(self, built, *arguments):
        super().__init__([built / "driver", *arguments], stdin=subprocess.PIPE, text=True)
        self._told = 0

    def tell(self, *commands):
        """Returns once the calls that an inference path would make have returned."""
        print(*commands, sep="\n", file=self.process.stdin, flush=True)
        self._told += len(commands)
        self.wait_until(lambda: self.log().count("done\n") == self._told)

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(30)


def scrape_at(sidecar, usage):
    return sidecar.wait_until(lambda: (found := sidecar.scrape()).value("kvcache_usage_ratio") == usage and found)


def usage_of(*bases):
    return sum(base + PLACE["current_device_bytes"] for base in bases) / 10_000


def expected(row, live, counted, together):
    """One field's total. ``live`` are the bases of live caches, ``counted`` those of all, and ``together`` the most."""
    name, place = row["field"], PLACE[row["field"]]
    if name.startswith("peak_"):
        gauge = name.replace("peak_", "" if "in_flight" in name else "current_")
        return max(max(counted) + place, sum(base + PLACE[gauge] for base in together))
    if "peak" in name or name.startswith("process_"):
        return max(counted) + place
    if name in ("queue_capacity", "per_layer_overflow_layers"):
        return max(live) + place if live else None
    return sum(base + place for base in (counted if row["type"] == "counter" else live))


def test_counters_outlive_their_caches_and_gauges_do_not(built):
    steps = [
        (["update 1 50 2 1", "update 1 100 2 3"], [100], [100], [100]),
        (["update 2 1000 2 1"], [100, 1000], [100, 1000], [100, 1000]),
        (["update 2 2000 2 1", "drop 2"], [100], [100, 2000], [100, 2000]),
        # A whole life between two reports, and a cache whose counters begin again.
        (["update 3 500 2 1", "drop 3", "update 1 10 2 1"], [10], [100, 2000, 500, 10], [100, 2000]),
        (["drop 1"], [], [100, 2000, 500, 10], [100, 2000]),
    ]
    with SidecarProcess() as sidecar, RustDriver(built, sidecar.push_url) as driver:
        sidecar.wait_until(lambda: sidecar.scrape().reason("usage") == "no_traffic")
        for commands, live, counted, together in steps:
            driver.tell(*commands)
            found = scrape_at(sidecar, usage_of(*live))
            for row in FIELDS:
                labels = dict([row["label"].split("=")]) if row["label"] else {}
                total = expected(row, live, counted, together)
                assert found.value(row["metric"], **labels) == total, (row["field"], commands)
                if row["per_layer"] == "yes":
                    layers = found.by("layer", row["metric"].replace("kvcache_", "kvcache_layer_"), **labels)
                    assert layers == dict.fromkeys(["0", "1", "overflow"], total), (row["field"], commands)
        assert (found.reason("usage"), found.value("kvgauge_reports_partial_total")) == (None, 0)
        assert (driver.finish(), "kvgauge:" in driver.log()) == (0, False)
        sidecar.wait_until(lambda: sidecar.reports()[0].get("final"))


def test_a_layer_that_is_missing_for_a_while_is_not_counted_twice(built):
    with SidecarProcess() as sidecar, RustDriver(built, sidecar.push_url) as driver:
        driver.tell("update 1 100 2 1")
        scrape_at(sidecar, usage_of(100))
        driver.tell("update 1 200 1 1")
        assert scrape_at(sidecar, usage_of(200)).value("kvcache_layer_tier_blocks", tier="host", layer="1") == 0
        driver.tell("update 1 300 2 1")
        hits = scrape_at(sidecar, usage_of(300)).value("kvcache_layer_demand_hits_total", layer="1")
        assert hits == 300 + PLACE["demand_hits"]


def test_the_largest_numbers_do_not_overflow_and_a_panic_is_not_a_clean_end(built):
    with SidecarProcess() as sidecar, RustDriver(built, sidecar.push_url) as driver:
        driver.tell(f"update 1 {2**64 - 1} 1 1", f"update 2 {2**64 - 1} 1 1")
        assert scrape_at(sidecar, 1).value("kvcache_demand_hits_total") == 2**64 - 1
        print("panic", file=driver.process.stdin)
        assert driver.finish() != 0
        assert scrape_at(sidecar, 0).value("kvgauge_reports_partial_total") == 0
        assert "final" not in sidecar.reports()[0]


def test_a_hung_sidecar_holds_nothing_up_and_loses_nothing(built):
    with SidecarProcess() as sidecar, RustDriver(built, sidecar.push_url) as driver:
        with sidecar.frozen():
            # If an update waited for the sidecar, these would take hours.
            driver.tell("update 1 100 80 20000", "drop 1", "update 2 200 2 1")
            assert driver.memory("VmHWM") < 32 * 2**20
            driver.wait_until(lambda: "cannot push reports" in driver.log())
        driver.wait_until(lambda: "accepted again" in driver.log())
        assert scrape_at(sidecar, usage_of(200)).value("kvcache_demand_hits_total") == 300 + 2 * PLACE["demand_hits"]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "not a URL"])
def test_without_a_sidecar_it_says_so_once_and_goes_on(built, url):
    with closed_port() as port, RustDriver(built, url.format(port)) as driver:
        driver.wait_until(lambda: "cannot push reports" in driver.log())
        driver.tell("update 1 100 2 1")
        assert (driver.finish(), driver.log().count("kvgauge:")) == (0, 1)


def test_the_token_is_read_for_each_report_and_never_logged(built, tmp_path):
    (tmp_path / "right").write_text("secret\n")
    token = tmp_path / "token"
    with SidecarProcess(f"--push.token-file={tmp_path / 'right'}") as sidecar:
        with RustDriver(built, sidecar.push_url, token) as driver:
            for logged, text in (("cannot read", "wrong"), ("401", "secret\nmore"), ("one line", "secret\r\n")):
                driver.wait_until(lambda logged=logged: logged in driver.log())
                token.write_text(text)
            sidecar.wait_until(sidecar.reports)
            assert "secret" not in driver.log()


def test_the_examples_own_program(built):
    with SidecarProcess() as sidecar:
        environment = os.environ | {"KVGAUGE_PUSH_URL": sidecar.push_url}
        subprocess.run([built / "kvgauge-sender"], env=environment, check=True, capture_output=True)
        sidecar.wait_until(lambda: any(report.get("final") for report in sidecar.reports()))
        found = sidecar.scrape()
    assert found.by("source", "kvcache_block_seals_total") == {"from-rust": 24}
    assert found.value("kvcache_tier_peak_bytes", tier="device") == 8 * 2**20
    assert found.value("kvcache_tier_bytes", tier="device") == 0
    assert found.find("kvcache_process_peak_rss_bytes") == []
