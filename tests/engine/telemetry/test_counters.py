"""The counters report only what the engine measures."""

import importlib.util

import torch

from kvgauge.engine.layout.groups import Layout
from kvgauge.engine.layout.kinds import FullAttention, KVShape, LayerSpec
from kvgauge.reports import layers, types


class StatsWithNewField(types.CacheLayerResidencyStats, kw_only=True):
    brand_new: types.Count | None = None


class ResidencyWithNewField(types.CacheResidencyReport, kw_only=True):
    brand_new: types.Count | None = None


def test_a_layer_field_that_the_engine_does_not_know_is_absent(monkeypatch):
    monkeypatch.setattr(types, "CacheLayerResidencyStats", StatsWithNewField)
    monkeypatch.setattr(types, "CacheResidencyReport", ResidencyWithNewField)
    monkeypatch.setattr(layers, "LAYER_FIELDS", StatsWithNewField.__struct_fields__)
    spec = importlib.util.find_spec("kvgauge.engine.telemetry.counters")
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))

    residency = fresh.Counters(Layout((LayerSpec(FullAttention(KVShape(1, 4, 4))),), torch.float32, 4)).residency()
    for row in (residency, residency.per_layer[0].stats, residency.per_layer_overflow):
        assert (row.brand_new, row.failures) == (None, 0)
