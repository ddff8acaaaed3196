"""An engine's page in, the scrape that it gives out, with no socket between."""

from kvgauge.collectors.metrics.render import render
from kvgauge.collectors.metrics.samples import COLLECTORS
from kvgauge.collectors.snapshot import Snapshot
from kvgauge.collectors.upstream import PageHistory, detect, parse
from tests.support.web import Scrape

QUERIES, HITS = "kvcache_prefix_query_tokens_total", "kvcache_prefix_hit_tokens_total"
USAGE, PINNED, RESIDENT = "kvcache_usage_ratio", "kvcache_tier_pinned_ratio", "kvcache_tier_resident_ratio"
CAPACITY, BYTES = "kvcache_tier_capacity_tokens", "kvcache_tier_bytes"


def page_of(sources):
    samples = [sample for collect in COLLECTORS.values() for sample in collect(Snapshot(sources))]
    page = Scrape(b"".join(render(samples, openmetrics=False)).decode())
    page.sources = sources
    return page


def scrape(text, history=None, join=None, **extras):
    lines = "".join(f"{line.strip()}\n" for line in text.strip().splitlines())
    return page_of((history or PageHistory("main")).sources(detect(parse(lines)), extras, None, join))


def vllm(queries=1000, hits=600, prompt=1000, waiting=0, more=""):
    return f"""
        vllm:num_requests_waiting {waiting}
        vllm:prompt_tokens_total {prompt}
        vllm:prefix_cache_queries_total {queries}
        vllm:prefix_cache_hits_total {hits}
        {more}
    """


def config(**labels):
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"vllm:cache_config_info{{{pairs}}} 1\n"


def warnings_of(page):
    return " ".join(page.sources[0].advice.warnings)


def hit_ratios(page, **labels):
    return {tier: hits / page.value(QUERIES, **labels) for tier, hits in page.by("tier", HITS, **labels).items()}
