"""Fuzzing targets for the engine's files and remote values, starting from the stored samples, and for its options.

Whatever a file holds, it is refused with the engine's own error, or it gives exactly the KV that was stored. No target
connects to a store.
"""

import json
import shutil
import sys
from contextlib import chdir, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers

from kvgauge.engine import CacheConfig, CacheError, ConfigError
from kvgauge.engine.blocks.keys import chain, root_key
from kvgauge.engine.config import LMCACHE_EXAMPLE
from kvgauge.engine.prompt_cache import LoadedPromptCaches
from kvgauge.engine.telemetry.counters import Counters
from kvgauge.engine.tiers.disk import DiskTier
from kvgauge.engine.tiers.disk_files import formats_of
from kvgauge.engine.tiers.remote import _open_store
from tests.engine.support import layout_of
from tests.support.tools import ROOT, missing

_SAMPLES = ROOT / "tests/engine/samples"


def _layout(sample):
    return layout_of(transformers.AutoModelForCausalLM.from_pretrained(_SAMPLES / sample / "model"))


def _read_blocks(folder, layout):
    config = CacheConfig(disk_path=folder, disk_budget="1MiB")
    with closing(DiskTier(config, config.disk_budget, layout)) as disk:
        for stored in disk.restore():
            page = torch.zeros(layout.depth, *layout.block_shape)
            with suppress(CacheError):
                disk.read_page(stored.address, page)
                yield stored.address, page


def _read_prompt_cache(fingerprint, folder, layout):
    library = LoadedPromptCaches(layout, Counters(layout))
    with suppress(CacheError):
        for key in chain(root_key(fingerprint), library.load(folder, fingerprint, ""), layout.block_tokens):
            for group in range(len(layout.groups)):
                if library.has(key, group):
                    library.read(key, group, page := torch.zeros(layout.depth, *layout.block_shape))
                    yield (key, group), page


@contextmanager
def _stored_file(stored, pattern, folder):
    """The bytes take the place of one file in a copy of the sample. They count as taken if no page is lost."""
    original, layout, read_pages = _SAMPLES / stored, _layout(Path(stored).parent), _read_blocks
    if (manifest := original / "manifest.json").exists():
        read_pages = partial(_read_prompt_cache, json.loads(manifest.read_text())["model"])
    file = min(original.glob(pattern))

    def pages_with(data):
        shutil.rmtree(copy := folder / "copy", ignore_errors=True)
        shutil.copytree(original, copy)
        (copy / file.relative_to(original)).write_bytes(data)
        return dict(read_pages(copy, layout))

    def read(data):
        pages = pages_with(data)
        assert all(page.numpy().tobytes() == intact[key].numpy().tobytes() for key, page in pages.items())
        return len(pages) == len(intact)

    intact = pages_with(file.read_bytes())
    yield read, [file.read_bytes()]


@contextmanager
def _remote_values(_folder):
    file, format = min(_SAMPLES.glob("hybrid/disk-v2/*/*-1-*.kv")), formats_of(_layout("hybrid"))[1]
    seed = file.read_bytes()

    def read(data):
        taken = format.levels_in(file.name, data) is not None
        assert taken == (data == seed)
        return taken

    yield read, [seed]


@contextmanager
def _store_option(option, seeds, folder):
    def read(data):
        try:  # Python decodes a command's arguments in this way.
            store = _open_store(CacheConfig(**{option: data.decode(errors="surrogateescape")}))
        except ConfigError:
            return False
        store.close()
        return True

    with chdir(folder):
        yield read, seeds


@contextmanager
def _lmcache_adapters(folder):
    if not (lmcache := ROOT / ".tools/lmcache").is_dir():
        missing("LMCache is not installed: .ci/install-tools installs it")
    seeds = [LMCACHE_EXAMPLE.encode(), b'{"type": "resp", "host": "127.0.0.1", "port": 1, "password": "secret"}']
    with mock.patch.object(sys, "path", [*sys.path, str(lmcache)]):
        with _store_option("lmcache_adapter", seeds, folder) as target:
            yield target


_URLS = [
    b"redis://me:secret@127.0.0.1:1/2?socket_timeout=1.5&protocol=3&client_name=a&health_check_interval=5",
    b"rediss://[::1]:1?ssl_cert_reqs=none&ssl_check_hostname=false&max_connections=4&retry_on_timeout=true",
    b"unix:///none/valkey.sock?db=1&encoding=utf-8",
]

TARGETS = {
    "block": partial(_stored_file, "full/disk-v1", "*/*.kv"),
    "block-to-convert": partial(_stored_file, "deep/disk-v1", "*/*.kv"),
    "checkpoint": partial(_stored_file, "hybrid/disk-v2", "*/*-1-*.kv"),
    "manifest": partial(_stored_file, "full/prompt-cache-v1", "manifest.json"),
    "manifest-2": partial(_stored_file, "hybrid/prompt-cache-v2", "manifest.json"),
    "shard": partial(_stored_file, "full/prompt-cache-v1", "shard-*"),
    "shard-2": partial(_stored_file, "hybrid/prompt-cache-v2", "shard-*"),
    "remote-value": _remote_values,
    "remote-url": partial(_store_option, "remote_url", _URLS),
    "lmcache-adapter": _lmcache_adapters,
}
