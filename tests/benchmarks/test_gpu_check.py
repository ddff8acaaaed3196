"""``make gpu-check`` on a CPU: the whole command, and that each of its checks can fail."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.caches import CacheBench
from benchmarks.gpu_check import copies, gpu_tests, logits, machine, speed
from benchmarks.gpu_check.__main__ import STEPS
from benchmarks.gpu_check.model import random_bench
from benchmarks.gpu_check.report import print_report
from benchmarks.gpu_check.size import GIB, TINY, CheckSize, MachineRoom, largest_size
from benchmarks.gpu_check.supervisor import CheckStep, run_steps
from tests.common.test_nvml import stand_in
from tests.support.processes import wait_for
from tests.support.tools import ROOT, tool

LARGE = MachineRoom(card=79 * GIB, ram=100 * GIB, disk=50 * GIB, flops=600e12, fused_attention=True)


def make(*arguments):
    command = [tool("make"), "--no-print-directory", "gpu-check", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def verdicts(lines):
    return [line.verdict for line in lines]


def step(name, seconds=60, **options):
    return CheckStep(name, f"tests.benchmarks.faulty_steps:{name}", seconds, **options)


def test_the_command_runs_every_step_with_a_given_python_and_installs_nothing(tmp_path):
    result = make(f"PYTHON={sys.executable}", f"VENV={tmp_path / 'venv'}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (tmp_path / "venv").exists()
    report = dict(re.findall(r"^(\S.*)\n((?:  .*\n)+)", result.stdout, re.MULTILINE))
    assert list(report) == [each.title for each in STEPS]
    assert report["Logits"].count("  ok  ") == 5
    for title in ("Decode", "Prefill", "Restart"):
        assert report[title].count("x the speed of DynamicCache") == 2
    assert "of the bare copy" in report["Host to device"]
    for title in ("Decode", "Prefill", "Restart", "Host to device", "NVML", "GPU tests"):
        assert re.search(r"not measured .* needs? (CUDA|a GPU)", report[title]), title
    assert re.search(r"0 passed, 0 failed, [1-9]\d* skipped", report["GPU tests"])


def test_the_command_installs_when_no_python_will_do(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    planned = make("--dry-run", f"PYTHON={tmp_path}/bare/bin/python", f"VENV={tmp_path}/venv", "MAKE=make").stdout
    assert re.search(r"lacks torch .*make install", planned)
    assert f"{tmp_path}/venv/bin/python -m benchmarks.gpu_check" in planned


def test_the_steps_deadlines_add_up_to_less_than_eight_minutes():
    assert sum(each.seconds for each in STEPS) < 8 * 60


@pytest.mark.parametrize("fault", ["a wrong block", "not a number"])
def test_wrong_logits_from_the_engine_fail(tmp_path, monkeypatch, fault):
    sound = CacheBench.logits

    def faulty(bench, ids, cache, keep=1):
        if isinstance(cache, transformers.DynamicCache):
            return sound(bench, ids, cache, keep)
        if fault == "not a number":
            return sound(bench, ids, cache, keep) * (torch.nan if cache.get_seq_length() > logits.CONTEXT + 30 else 1)
        return sound(bench, logits.with_a_wrong_block(ids) if ids.shape[1] > logits.CONTEXT else ids, cache, keep)

    monkeypatch.setattr(CacheBench, "logits", faulty)
    control, *cases = verdicts(logits.check(TINY, tmp_path))
    assert control == "ok"
    assert cases[:3] == ["FAILED"] * 3


def test_a_limit_that_would_let_a_wrong_block_pass_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(logits, "ROUNDINGS_ALLOWED", 1000)
    assert next(logits.check(TINY, tmp_path)).verdict == "FAILED"


def test_a_context_that_never_left_the_device_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(logits, "quarter", logits.whole)
    failed = [line.text for line in logits.check(TINY, tmp_path) if line.verdict == "FAILED"]
    assert len(failed) == 2
    assert all("did not run as meant" in text for text in failed)


def test_a_model_is_freed_before_the_next_is_built(tmp_path, monkeypatch):
    """Few cards have room for two."""
    models = []

    def only_bench(size):
        gc.collect()
        assert not any(model() for model in models)
        bench = random_bench(size)
        models.append(weakref.ref(bench.model))
        return bench

    for module in (logits, speed, copies):
        monkeypatch.setattr(module, "random_bench", only_bench)
    for number, check in enumerate((logits.check, speed.decode, speed.prefill, speed.restart, copies.check)):
        list(check(replace(TINY, tokens=2048), tmp_path / str(number)))
    only_bench(TINY)
    assert len(models) == 7


def test_a_step_that_raises_crashes_or_hangs_fails_alone(tmp_path, capsys):
    lines = list(run_steps([*map(step, ("gives_a_size", "raises", "crashes", "works"))], tmp_path))
    assert [line.text for _, line in lines[:3]] == [
        "measured first",
        "MemoryError: out of memory",
        "Its process ended with the status -9.",
    ]
    assert lines[3][1].verdict == "ok"
    assert not print_report(lines)
    assert "FAILED: raises, crashes." in capsys.readouterr().out

    steps = [step("gives_a_size", 5), step("hangs", 0), step("works"), step("works"), step("works", new_process=True)]
    child, stopped, first, second, third = (line for _, line in run_steps(steps, tmp_path))
    assert (stopped.verdict, first.verdict) == ("FAILED", "ok")
    assert "time was up" in stopped.text
    assert first == second != third
    wait_for(lambda: not Path(f"/proc/{child.text}/exe").exists())
    assert not list(tmp_path.iterdir())


def test_without_a_size_no_step_runs(tmp_path):
    lines = [line for _, line in run_steps([step("raises"), step("works")], tmp_path)]
    assert verdicts(lines) == ["", "FAILED", "not measured"]


@pytest.mark.parametrize(
    ("body", "on_a_gpu", "on_a_cpu"),
    [
        ("pass", ["ok"], ["ok"]),
        ("skip('no kernel')", ["FAILED"] * 2, ["not measured"]),
        ("assert False", ["FAILED"] * 2, ["FAILED"] * 2),
        ("return\nimport missing_module", ["FAILED"] * 2, ["FAILED"] * 2),
        ("return\ndel test_it", ["FAILED"], ["FAILED"]),
    ],
    ids=["passes", "skips", "fails", "cannot be imported", "none"],
)
def test_only_tests_that_ran_are_a_pass(tmp_path, monkeypatch, body, on_a_gpu, on_a_cpu):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    file = tmp_path / "test_sample.py"
    file.write_text(f"from pytest import mark, skip\n@getattr(mark, 'gpu')\ndef test_it():\n    {body}\n")
    assert [verdicts(gpu_tests.run_tests([file], on_gpu, tmp_path)) for on_gpu in (True, False)] == [on_a_gpu, on_a_cpu]


def test_each_file_marks_its_own_gpu_tests():
    """The check looks for the mark's text, so it would miss a test that borrows the mark from a helper."""
    marking = [path for path in ROOT.glob("tests/**/*.py") if gpu_tests.MARK in path.read_text()]
    assert marking
    assert [path for path in marking if not path.name.startswith("test_")] == []


def test_the_full_model_has_the_weights_that_its_size_says():
    size = CheckSize(device="meta")
    bench = random_bench(size)
    assert sum(weight.numel() for weight in bench.model.parameters() if weight.ndim == 2) == size.weights
    assert round(size.weights / 1e9, 2) == 8.03
    assert bench.block_bytes == 256 * size.token_bytes == 32 * 2**20


@pytest.mark.parametrize(
    ("less", "layers", "tokens"),
    [
        ({}, 32, 32768),
        ({"card": 23 * GIB, "flops": 160e12}, 32, 8192),
        ({"card": 7.3 * GIB, "flops": 40e12}, 4, 8192),
        ({"card": 14.5 * GIB, "flops": 2.5e12, "fused_attention": False}, 2, 4096),
        ({"ram": 4 * GIB}, 19, 8192),
        ({"disk": GIB}, 10, 8192),
    ],
)
def test_the_size_fits_the_machine(less, layers, tokens):
    size = largest_size(LARGE._replace(**less))
    assert (size.layers, size.tokens) == (layers, tokens)


def test_the_report_says_why_the_model_is_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Small card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7.3 * GIB, 8 * GIB))
    monkeypatch.setattr(machine, "_flops", lambda device: LARGE.flops)
    _, reason, model, size = machine.choose_size(tmp_path)
    assert "too little GPU memory" in reason.text
    assert model.text.startswith(f"{size.layers} layers")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * GIB, 8 * GIB))
    with pytest.raises(RuntimeError, match="too little GPU memory even for two layers"):
        list(machine.choose_size(tmp_path))


NVML_STEP = """
import json, os, types
from dataclasses import replace
from pathlib import Path
import torch
from benchmarks.gpu_check import machine, nvml
from benchmarks.gpu_check.size import GIB, TINY

folder, found = Path(os.environ["NVML_FAULTS"]), {}
found["unused card"] = [line.verdict for line in list(machine.choose_size(folder))[:-1]]
size = replace(TINY, device="cpu:0", copy_bytes=GIB // 4)  # Any device but "cpu" takes the GPU's path.
nvml.BUSY_SECONDS, free = 0.01, iter([79 * GIB, 78 * GIB] * 3)
torch.cuda.mem_get_info = lambda device: (next(free), 79 * GIB)

def receive(count):
    global received
    received += count
    (folder / "pcie").write_text(f"{received} {bits}")

for case, uuid, bits, share in [
    ("whole", "plain", 64, 1.1),
    ("wraps", "plain", 32, 1.05),
    ("too low", "plain", 64, 0.5),
    ("unknown", "other", 64, 1),
]:
    received = 5 * GIB
    receive(0)
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=uuid)
    nvml.bare_copy = lambda size: lambda: receive(int(share * size.copy_bytes))
    found[case] = list(nvml.check(size, folder))
print(json.dumps(found))
"""


def test_nvml_is_compared_with_what_was_done(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("PyTorch would use the stand-in for NVML too")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-c", NVML_STEP]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment | stand_in(tmp_path)))
    assert found["unused card"] == ["", "FAILED", ""]
    # The stand-in has the right total, but its memory in use never rises, and it is only 37% busy.
    assert [verdict for verdict, _ in found["whole"]] == ["ok", "FAILED", "FAILED", "ok"]
    moved = "PCIe bytes: 10.0 GiB were copied, and NVML's counter moved by"
    assert found["whole"][-1] == ["ok", f"{moved} 11.0 GiB. kvgauge exports it."]
    assert found["wraps"][-1] == ["ok", f"{moved} 2.5 GiB. kvgauge leaves it out."]
    assert found["too low"][-1] == ["FAILED", f"{moved} 5.0 GiB. kvgauge exports it."]
    assert [verdict for verdict, _ in found["unknown"]] == ["FAILED"]
