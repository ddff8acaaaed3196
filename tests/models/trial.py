"""One model's trial: every way of using the engine gives the stock logits, and reuses what it should."""

import logging
import tempfile
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import NamedTuple

import torch

from kvgauge.engine import CacheConfig, CacheEngine, UnsupportedError
from kvgauge.engine.hf.arguments import TEXT_BEFORE_AN_IMAGE_IS_PLAIN
from kvgauge.engine.hf.fingerprint.edits import StockModules
from kvgauge.engine.hf.probe import probe_model
from tests.engine.support import assert_same, with_cache
from tests.models.images import IMAGE_TYPES, image_prompt

BLOCK, CHUNK = 8, 16
# With the stock cache alone, padding moves this type's logits by 3e-4, through rounding.
_TOLERANCES = {"bailing_hybrid": 1e-3}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


class Outcome(NamedTuple):
    """``refusal`` is the engine's reason, or ``None`` for a model that is exact with reuse."""

    refusal: str | None
    layers: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def text(count, seed):
    return torch.randint(10, 90, (1, count), generator=torch.Generator().manual_seed(seed))


DOCUMENT = text(70, 0)
# The questions are longer than a chunk, so the end of a prompt says nothing about where the document ends.
FIRST, SECOND, THIRD = (torch.cat([DOCUMENT, text(21, seed)], 1) for seed in (1, 2, 3))


def padded(*rows):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def config_in_blocks(layout, device, host=0, disk=0, path=None, **options):
    """Budgets in blocks a layer. The last tier has room for a checkpoint beside each of its blocks."""
    with_checkpoint = layout.page_bytes * len(layout.groups)
    size = layout.page_bytes * max(1, len(layout.paged)) if disk else with_checkpoint
    return CacheConfig(
        **{"block_tokens": layout.block_tokens, "prefill_chunk_tokens": CHUNK} | options,
        device_budget=device * size,
        host_budget=host * size or None,
        disk_budget=2 * disk * with_checkpoint or None,
        disk_path=path,
    )


@contextmanager
def engine_log():
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("kvgauge.engine")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def counts(engine):
    report = engine.report()
    return sum(report.prefix_cache.hit_tokens.values()), report.misses.tokens["bypassed"], report.misses.query_tokens


class Trial:
    """Runs prompts through an engine and through the model alone."""

    def __init__(self, model):
        self.model, self._expected = model, {}

    def generate(self, engine, prompt):
        """Returns the tokens that were reused, and those that bypassed the cache."""
        prompt = padded(prompt) if isinstance(prompt, torch.Tensor) else prompt
        prompt = {name: value.to(self.model.device) for name, value in prompt.items()}
        key = str({name: value.sum().item() for name, value in prompt.items()}), str(prompt["input_ids"].tolist())
        if key not in self._expected:
            self._expected[key] = self.model.generate(**prompt, **GREEDY)
        before, output = counts(engine), engine.generate(**prompt, **GREEDY)
        tolerance = _TOLERANCES.get(self.model.config.model_type, 1e-4)
        assert_same(torch.stack(output.logits), torch.stack(self._expected[key].logits), tolerance)
        reused, bypassed, looked_up = (now - then for now, then in zip(counts(engine), before, strict=True))
        assert looked_up == prompt["attention_mask"].sum()
        return reused, bypassed

    @torch.no_grad()
    def forward(self, engine, ids):
        """A plain call must agree with the blocks that generate stored, and the other way round."""
        ids = ids.to(self.model.device)
        expected = self.model(input_ids=ids).logits
        with engine.cache_for(ids) as cache:
            reused = cache.get_seq_length()
            assert_same(
                self.model(input_ids=ids[:, reused:], **with_cache(self.model, cache)).logits, expected[:, reused:]
            )
        return reused

    def questions(self, engine):
        assert self.generate(engine, FIRST) == (0, 0), "cold"
        assert self.generate(engine, FIRST) == (FIRST.shape[1] // BLOCK * BLOCK, 0), "repeated"
        self.another_question(engine, SECOND)

    def another_question(self, engine, prompt):
        reused, bypassed = self.generate(engine, prompt)
        assert (reused >= DOCUMENT.shape[1] - CHUNK, bypassed) == (True, 0), f"branched: {reused}, {bypassed}"

    def batches(self, engine, log):
        """Returns whether padded rows reuse. If they do not, that must be counted and logged."""
        short, new = FIRST[:, :52], text(45, 4)
        reused, bypassed = self.generate(engine, padded(FIRST, short))
        assert not bypassed or any("bypassed the prefix cache" in record.getMessage() for record in log)
        assert reused + bypassed >= FIRST.shape[1] + short.shape[1] - 2 * CHUNK
        self.generate(engine, padded(text(62, 5), new))
        self.generate(engine, new)  # Whatever the padded row has shared must be right without the padding too.
        return reused >= 2 * (short.shape[1] - CHUNK)

    def images(self, engine):
        """Returns whether the text before an image is reused."""
        splits = self.model.config.model_type in TEXT_BEFORE_AN_IMAGE_IS_PLAIN
        before = text(37, 6)
        for seed in (0, 0, 1):
            reused, bypassed = self.generate(engine, image_prompt(self.model, before, text(19, 7), seed))
            assert bypassed
        assert reused == (32 if splits else 0)
        after_an_image = torch.cat([before, text(30, 8)], 1)
        self.forward(engine, after_an_image)
        self.generate(engine, after_an_image)
        return splits


def run_trial(model):
    try:
        facts = probe_model(model, BLOCK)
    except UnsupportedError as error:
        return Outcome(str(error).partition("is not supported: ")[2])
    layout, trial, notes = facts.layout, Trial(model), []
    with engine_log() as log, CacheEngine(model, config_in_blocks(layout, 80)) as engine:
        assert not any("were edited" in record.getMessage() for record in log), "its config does not build it again"
        trial.questions(engine)
        assert trial.forward(engine, THIRD) >= DOCUMENT.shape[1] - CHUNK
        trial.another_question(engine, THIRD)
        if not trial.batches(engine, log):
            notes.append("padded rows do not reuse")
        if hasattr(model.config, "vision_config") and model.config.model_type in set(IMAGE_TYPES) - {"git"}:
            notes += ["text before an image is reused"] * trial.images(engine)
    with tempfile.TemporaryDirectory() as folder:
        tiered = config_in_blocks(layout, 3, 2, 60, folder)
        with CacheEngine(model, tiered) as engine:
            trial.questions(engine)
            residency = engine.report().residency
            assert residency.host_demotions > 0 < residency.disk_demotions
        with CacheEngine(model, tiered) as engine:
            trial.another_question(engine, THIRD)
            assert engine.report().prefix_cache.hit_tokens["disk"] >= DOCUMENT.shape[1] - CHUNK
    assert not StockModules(model).edits(dict(model.named_modules())), "running it looks like an edit"
    notes += ["gathers whole layers"] * bool(facts.gather_reason)
    return Outcome(None, kinds_of_layer(layout), tuple(notes))


def kinds_of_layer(layout):
    names = {"FullAttention": "full", "SlidingWindow": "sliding", "ChunkedAttention": "chunked"}
    kinds = {names[type(kind).__name__]: None for kind in layout.paged}
    others = {
        "latent": any(kind.shape.latent for kind in layout.paged),
        "mixed shapes": len({kind.shape for kind in layout.paged}) > 1,
        "shared KV": any(layer.borrows is not None for layer in layout.layers),
        "recurrent": layout.states,
    }
    return (*kinds, *(name for name, applies in others.items() if applies))
