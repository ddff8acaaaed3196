"""``RequestHandle``, and the longest sequence that the budgets hold."""

import pytest
import torch

from kvgauge.engine import BudgetError, CacheConfig, CacheEngine, RequestCancelledError, RequestHandle
from tests.engine.support import layout_of, tiny, tokens


def generate(generator, ids, new_tokens, **options):
    return generator.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)


def reused(engine, ids, **options):
    generate(engine, ids, 1, handle=(handle := RequestHandle()), **options)
    return handle.reused_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
def test_a_handle_counts_the_hits_that_the_report_counts(family):
    with CacheEngine(tiny(family), CacheConfig(block_tokens=4)) as engine:
        counts = [reused(engine, ids) for ids in (tokens(22), tokens(22), tokens(22, rows=2), tokens(22, rows=2))]
        assert (counts[:2], counts[3]) == ([0, 20], 40)
        assert sum(counts) == sum(engine.report().prefix_cache.hit_tokens.values())


def test_a_prompt_that_bypasses_the_cache_reused_nothing_and_without_reuse_there_is_no_count():
    with CacheEngine(tiny(), CacheConfig(block_tokens=4)) as engine:
        embeddings, handle = tiny().get_input_embeddings()(tokens(9)), RequestHandle()
        engine.generate(inputs_embeds=embeddings, max_new_tokens=1, handle=handle)
        assert handle.reused_tokens == 0
    with CacheEngine(tiny(), CacheConfig(disable_radix_cache=True)) as engine:
        assert reused(engine, tokens(9)) is None


def test_a_cancelled_request_leaves_its_finished_blocks_for_the_next():
    model, ids, handle = tiny(), tokens(30), RequestHandle()
    with CacheEngine(model, CacheConfig(block_tokens=4, prefill_chunk_tokens=8)) as engine:
        with model.get_input_embeddings().register_forward_pre_hook(lambda *_: handle.cancel()):
            with pytest.raises(RequestCancelledError):
                generate(engine, ids, 5, handle=handle)
        assert engine.report().schedule.cache_usage == 0
        assert reused(engine, ids) == 8
        assert torch.equal(generate(engine, ids, 5), generate(model, ids, 5))


@pytest.mark.parametrize("tiers", [{"device": 12}, {"device": 6, "host": 6}, {"device": 6, "disk": 7}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
def test_the_longest_sequence_runs_however_it_is_split_and_whatever_is_cached(family, tiers, tmp_path):
    model = tiny(family)
    layout = layout_of(model)
    budgets = {f"{tier}_budget": pages * len(layout.paged) * layout.page_bytes for tier, pages in tiers.items()}
    config = CacheConfig(block_tokens=4, disk_path=tmp_path if "disk" in tiers else None, **budgets)
    with CacheEngine(model, config) as engine:
        longest = engine.max_sequence_tokens()
        for prompt in (longest - 1, longest - 1, longest - 4, longest - 4, 3):
            ids = tokens(longest)[:, :prompt]
            assert torch.equal(generate(engine, ids, longest - prompt), generate(model, ids, longest - prompt))
        with pytest.raises(BudgetError):
            generate(engine, tokens(longest + (1 if family != "gemma3" else 24)), 1)


@pytest.mark.parametrize("family", ["mistral", "mamba2"])
def test_a_model_that_keeps_no_more_as_it_goes_has_no_longest_sequence(family):
    with CacheEngine(tiny(family), CacheConfig(block_tokens=4)) as engine:
        assert engine.max_sequence_tokens() is None
