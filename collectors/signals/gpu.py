"""The GPU signal: NVML's readings of each card. Its series have no source, since several sources may share a card."""

from ...common.units import format_size
from ...reports.types import Report
from ..rows import row
from ..signal import Finding, Signal
from ..wording import percent

# fmt: off
_ROWS = (
    row("kvcache_gpu_memory_used_bytes", "GPU memory in use by all processes, from NVML.", "gpus.*.memory_used_bytes",
        "uuid"),
    row("kvcache_gpu_memory_total_bytes", "GPU memory installed, from NVML.", "gpus.*.memory_total_bytes", "uuid"),
    row("kvcache_gpu_utilization_ratio", "Share of NVML's last sample period in which a kernel ran.",
        "gpus.*.utilization_ratio", "uuid"),
    row("kvcache_gpu_pcie_received_bytes_total",
        "Bytes that the GPU received over PCIe, from NVML. Absent if the driver's counter may wrap.",
        "gpus.*.pcie_received_bytes", "uuid"),
    row("kvcache_gpu_pcie_sent_bytes_total",
        "Bytes that the GPU sent over PCIe, from NVML. Absent if the driver's counter may wrap.",
        "gpus.*.pcie_sent_bytes", "uuid"),
)
# fmt: on


def _describe(report: Report) -> Finding:
    cards = []
    for uuid, gpu in (report.gpus or {}).items():
        parts = [
            f"{format_size(size)} {word}"
            for word, size in (("used", gpu.memory_used_bytes), ("in all", gpu.memory_total_bytes))
            if size is not None
        ]
        if gpu.utilization_ratio is not None:
            parts.append(f"{percent(gpu.utilization_ratio)} busy")
        cards.append(f"{uuid}: {', '.join(parts)}")
    return Finding(None, "; ".join(cards))


SIGNAL = Signal(
    name="gpu",
    title="GPU",
    paths=[["gpus.*.memory_used_bytes", "gpus.*.memory_total_bytes", "gpus.*.utilization_ratio"]],
    rows=_ROWS,
    describe=_describe,
    fixes={
        "not_reported": "kvgauge serve reads it from NVML, where it can see the GPU.",
        "disabled": "Start kvgauge without --no-collector.nvml.",
        "unreachable": "NVML finds no GPU here. Let kvgauge see the driver, or have the engine send its readings.",
    },
    per_source=False,
    position=6,
)
