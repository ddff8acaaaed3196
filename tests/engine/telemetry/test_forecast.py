"""The forecast against the engine really run at other sizes."""

import random

import pytest
import torch

from tests.engine.support import engine_for, feed, tiny, tokens, with_cache


def chats(requests=300):
    """Prompts of chats that share three system prompts, with recent chats the likeliest to go on."""
    choose, histories = random.Random(0), []
    for number in range(requests):
        back = int(choose.expovariate(1 / 10))
        goes_on = back < len(histories) and choose.random() < 0.8 and histories[-1 - back].shape[1] < 100
        history = histories.pop(-1 - back) if goes_on else tokens(16, seed=choose.randrange(3))
        histories.append(torch.cat([history, tokens(choose.randint(5, 20), seed=100 + number)], 1))
        yield histories[-1]


def run(scale, shape, folder):
    model = tiny(num_hidden_layers=1)
    with engine_for(model, *(int(blocks * scale) for blocks in shape), path=folder) as engine:
        for ids in chats():
            with engine.cache_for(ids) as cache:
                model(ids[:, cache.get_seq_length() :], **with_cache(model, cache))
        return engine.report()


@pytest.mark.parametrize("shape", [(80,), (16, 24, 40)], ids=["device", "three tiers"])
def test_half_and_twice_the_size_are_forecast_within_one_point(shape, tmp_path):
    reports = {scale: run(float(scale), shape, tmp_path / scale) for scale in ("0.5", "1", "2")}
    forecast = reports["1"].forecast
    assert list(forecast.hit_tokens) == ["0.25", "0.5", "1", "2", "4", "8"]
    assert forecast.query_tokens == sum(ids.shape[1] for ids in chats())
    real = {
        scale: sum(r.prefix_cache.hit_tokens.values()) / r.prefix_cache.query_tokens for scale, r in reports.items()
    }
    predicted = {scale: forecast.hit_tokens[scale] / forecast.query_tokens for scale in real}
    print(f"real {real}, forecast {predicted}")
    assert real["0.5"] + 0.05 < real["1"] < real["2"] - 0.05  # or any forecast would do
    assert predicted == pytest.approx(real, abs=0.01)


def test_one_tier_alone_at_twice_the_size_is_forecast_within_one_point(tmp_path):
    forecast = run(1, (12, 24, 8), tmp_path / "now").forecast
    larger = {"device": (24, 24, 8), "host": (12, 48, 8)}
    reports = {tier: run(1, shape, tmp_path / tier).prefix_cache for tier, shape in larger.items()}
    real = {tier: sum(report.hit_tokens.values()) / report.query_tokens for tier, report in reports.items()}
    predicted = {tier: forecast.tier_hit_tokens[tier]["2"] / forecast.query_tokens for tier in real}
    print(f"real {real}, forecast {predicted}")
    assert real["device"] + 0.03 < real["host"]  # or one forecast would do for both
    assert predicted == pytest.approx(real, abs=0.01)
    assert list(forecast.tier_hit_tokens) == ["device", "host", "disk"]


def test_adopted_blocks_are_in_the_forecast(tmp_path):
    for reused in (0, 20):
        with engine_for(tiny(), 4, 0, 8, tmp_path) as engine:
            feed(engine, tiny(), tokens(21))
            hits = engine.report().forecast.hit_tokens
        assert (hits["0.25"], hits["1"]) == (min(reused, 8), reused)


def test_memory_is_bounded_by_the_largest_scale():
    with engine_for(tiny(), 4) as engine:
        for seed in range(20):
            feed(engine, tiny(), tokens(13, seed))
        assert len(engine._context.lookup.forecast._stack) == 8 * 4 - 1


def test_a_sliding_window_has_no_forecast():
    with engine_for(tiny("mistral"), 8) as engine:
        assert (engine.report().forecast, engine.report().absent) == (None, {"forecast": "unsupported"})
