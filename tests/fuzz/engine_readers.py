"""Fuzzes the readers of block files and prompt caches, starting from the stored samples.

    pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris python -m tests.fuzz.engine_readers block|manifest|shard -max_total_time=120

Whatever a file holds, it is refused with the engine's own error, or it gives exactly the KV that was stored.
"""

import json
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import torch

from kvgauge.engine import CacheConfig, CacheError
from kvgauge.engine.blocks.keys import chain, root_key
from kvgauge.engine.layout.groups import Layout
from kvgauge.engine.layout.kinds import FullAttention, KVShape, LayerSpec
from kvgauge.engine.prompt_cache import LoadedPromptCaches
from kvgauge.engine.telemetry.counters import Counters
from kvgauge.engine.tiers.disk import DiskTier
from kvgauge.engine.tiers.disk_files import file_name

SAMPLE = Path(__file__).parents[1] / "engine/samples/full"
MANIFEST = json.loads((SAMPLE / "prompt-cache-v1/manifest.json").read_text())
LAYOUT = Layout((LayerSpec(FullAttention(KVShape(1, 4, 4))),) * 2, torch.float32, block_tokens=4)
KEYS = chain(root_key(MANIFEST["model"]), MANIFEST["tokens"], LAYOUT.block_tokens)


def read_blocks(folder):
    config = CacheConfig(disk_path=folder / "disk-v1", disk_budget="1MiB")
    with closing(DiskTier(config, config.disk_budget, LAYOUT)) as disk:
        for key in KEYS:
            page = torch.empty(LAYOUT.depth, *LAYOUT.block_shape)
            with suppress(CacheError):
                disk.read_page(file_name(LAYOUT.tag, 0, key), page)
                yield key, page
        assert len(disk.restore()) >= len(KEYS) - 1


def read_prompt_cache(folder):
    library = LoadedPromptCaches(LAYOUT, Counters(LAYOUT))
    with suppress(CacheError):
        tokens = library.load(folder / "prompt-cache-v1", MANIFEST["model"], "")
        for key in chain(root_key(MANIFEST["model"]), tokens, LAYOUT.block_tokens):
            if library.has(key, 0):
                page = torch.empty(LAYOUT.depth, *LAYOUT.block_shape)
                library.read(key, 0, page)
                yield key, page


TARGETS = {
    "block": ("disk-v1/*/*.kv", read_blocks),
    "manifest": ("prompt-cache-v1/manifest.json", read_prompt_cache),
    "shard": ("prompt-cache-v1/shard-*", read_prompt_cache),
}


class FuzzTarget:
    """Puts bytes in the place of one file of a copy of the sample, and returns how many pages could be read."""

    def __init__(self, name, folder):
        pattern, self._read = TARGETS[name]
        self._folder = Path(shutil.copytree(SAMPLE, folder / "sample"))
        self._path = min(self._folder.glob(pattern))
        self.seed, self._stored = self._path.read_bytes(), dict(self._read(self._folder))

    def __call__(self, data):
        self._path.write_bytes(data)
        pages = dict(self._read(self._folder))
        assert all(torch.equal(page, self._stored[key]) for key, page in pages.items())
        return len(pages)


def main():
    import atheris

    with tempfile.TemporaryDirectory() as scratch:
        target, corpus = FuzzTarget(sys.argv[1], Path(scratch)), Path(scratch, "corpus")
        corpus.mkdir()
        (corpus / "seed").write_bytes(target.seed)
        for reader in (
            DiskTier.restore,
            DiskTier.read,
            DiskTier.read_page,
            DiskTier._read_block,
            LoadedPromptCaches.load,
            LoadedPromptCaches.read,
        ):
            atheris.instrument_func(reader)
        atheris.instrument_func(sys.modules[LoadedPromptCaches.__module__]._read_manifest)
        atheris.Setup([sys.argv[0], "-timeout=10", *sys.argv[2:], str(corpus)], lambda data: target(data) and None)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
