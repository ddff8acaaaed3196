"""What the commands that run the engine share: its options as flags, and its errors in the flags' words."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from .models import DTYPES
from .options import BUDGET, FILE, POSITIVE_DURATION, flag

_Function = TypeVar("_Function", bound=Callable[..., Any])
_POSITIVE, _COUNT = click.IntRange(1), click.IntRange(0)

# One for each field of CacheConfig, which cannot be imported without torch. A test checks that they match.
ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "device_budget": {
        "type": BUDGET,
        "default": "1GiB",
        "help": "KV on the model's device: a size, or a share of free memory, such as 50%.",
    },
    "host_budget": {"type": BUDGET, "help": "KV in host memory."},
    "disk_budget": {"type": BUDGET, "help": "KV on disk, where it outlives the process."},
    "disk_path": {"type": click.Path(file_okay=False), "help": "The disk tier's folder."},
    "block_tokens": {"type": _POSITIVE, "default": 256, "help": "Tokens in a block, the unit of reuse."},
    "prefill_chunk_tokens": {"type": _POSITIVE, "default": 1024, "help": "The most tokens in one forward pass."},
    "protected_recent_blocks": {"type": _COUNT, "default": 1, "help": "Newest blocks that stay on the device."},
    "protected_prefix_blocks": {"type": _COUNT, "default": 0, "help": "Leading blocks that outlive a sliding window."},
    "disk_queue_capacity": {"type": _POSITIVE, "default": 16, "help": "Disk writes that may be pending."},
    "enable_hierarchical_cache": {"is_flag": True, "help": "Reuse prefixes from the lower tiers too."},
    "disable_radix_cache": {"is_flag": True, "help": "Reuse no prefixes."},
    "disable_chunked_prefill": {"is_flag": True, "help": "Run each prompt in one forward pass."},
    "prefix_cache_backend": {
        "metavar": "NAME",
        "help": "none, chunk, radix, hierarchical, swa_radix, swa_chunk, lora or lmcache. By default the flags choose.",
    },
    "remote_url": {"metavar": "URL", "help": "A Valkey or Redis that replicas share, such as redis://valkey:6379."},
    "remote_password_file": {"type": FILE, "help": "A file with that server's password."},
    "remote_timeout": {"type": POSITIVE_DURATION, "default": 3.0, "help": "A request's longest wait for that store."},
    "lmcache_adapter": {"metavar": "JSON", "help": "An LMCache storage adapter to use as the remote tier instead."},
}


def _flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def engine_flags(command: _Function) -> _Function:
    for option, attributes in reversed(ENGINE_FLAGS.items()):
        command = flag(_flag_of(option), **attributes)(command)
    return command


def model_flags(command: _Function) -> _Function:
    command = flag("--adapter", metavar="NAME_OR_PATH", help="A peft adapter to put on the model.")(command)
    help_ = "auto is float32 on a CPU, and the checkpoint's own on CUDA."
    return flag("--dtype", type=click.Choice(DTYPES), default="auto", help=help_)(command)


@contextmanager
def engine_errors() -> Iterator[None]:
    """Turn the engine's errors into messages that name flags."""
    from ..engine import CacheError

    try:
        yield
    except CacheError as error:
        options = rf"(?<![\w/.-])({'|'.join(ENGINE_FLAGS)})(?![\w/])"
        raise click.ClickException(re.sub(options, lambda match: _flag_of(match[1]), str(error))) from None
