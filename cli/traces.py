"""Reading a request trace in Mooncake's format, and a model's config."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec
from msgspec import Meta, Struct

from ..reports.text import encoding_of, read_text

MAX_LINE = 64 * 2**20
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}
# Each of these, in some family of models, says which layers have no KV of their own.
_HYBRID_KEYS = (
    *("attn_layer_period", "attn_layer_indices", "attn_type_list", "block_types", "full_attention_interval"),
    *("full_attn_idxs", "hybrid_override_pattern", "layers_block_type", "linear_attn_config", "num_kv_shared_layers"),
)

_Size = Annotated[int, Meta(gt=0, le=2**32)]


class _Request(Struct):
    input_length: Annotated[int, Meta(ge=0, le=2**53)]
    hash_ids: list[int | str]


def read_trace(path: Path, block_tokens: int) -> Iterator[tuple[list[int | str], int]]:
    """Each request's blocks and prompt length, in the file's order. Raises ``ValueError``, naming any bad line."""
    decode = msgspec.json.Decoder(_Request, strict=False).decode  # pandas writes 700 as 700.0.
    number = 0
    try:
        with _open(path) as file:
            while line := file.readline(MAX_LINE):
                number += 1
                # A byte order mark is left in the middle of a file by joining two.
                if line := line.strip().lstrip("\ufeff"):
                    request = decode(line)
                    _check(request, block_tokens)
                    yield request.hash_ids, request.input_length
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path}: the gzip data is damaged or cut short after line {number}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        fault = error if isinstance(error, msgspec.DecodeError) else "this is not JSON text"
        raise ValueError(
            f"{path}, line {number or 1}: {fault}. "
            'Each line must be one request, like {"input_length": 700, "hash_ids": [0, 1]}'
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    with io.BufferedReader(io.FileIO(sys.stdin.fileno() if str(path) == "-" else path)) as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        # Bytes that are not text are let through, so that the line they are on gets the blame.
        yield io.TextIOWrapper(file, encoding_of(file.peek(4)), errors="surrogateescape")


def _check(request: _Request, block_tokens: int) -> None:
    """With the wrong block size, every figure in tokens would be wrong without a sign."""
    blocks, length = len(request.hash_ids), request.input_length
    if not length // block_tokens <= blocks <= -(-length // block_tokens):
        raise ValueError(
            f"{length} tokens do not make {blocks} blocks of {block_tokens}; give the trace's own with --block-tokens"
        )


class _Config(Struct):
    num_hidden_layers: _Size | None = None
    num_attention_heads: _Size | None = None
    num_key_value_heads: _Size | None = None
    hidden_size: _Size | None = None
    head_dim: _Size | None = None
    n_layer: _Size | None = None
    n_head: _Size | None = None
    n_embd: _Size | None = None
    multi_query: bool | None = None
    num_kv_heads: _Size | None = None
    new_decoder_architecture: bool | None = None
    kv_lora_rank: _Size | None = None
    qk_rope_head_dim: Annotated[int, Meta(ge=0)] | None = None
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    text_config: "_Config | None" = None


def token_bytes(path: Path, dtype: str | None) -> int:
    """The bytes of KV that one token takes over all layers, by a transformers ``config.json`` or the folder with it."""
    path = path / "config.json" if path.is_dir() else path
    try:
        keys = msgspec.json.decode(read_text(path), type=dict)
        outer = msgspec.convert(keys, _Config, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not a model's config.json: {error}") from None
    config = outer.text_config or outer
    if key := next(filter((keys.get("text_config") or keys).get, _HYBRID_KEYS), None):
        raise ValueError(f"{path} has {key}: not every layer keeps KV, so leave --model-config out")
    dtype = dtype or config.dtype or config.torch_dtype or outer.dtype or outer.torch_dtype
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"{path} names no dtype that is known here: give --kv-dtype")

    layers, heads = config.num_hidden_layers or config.n_layer, config.num_attention_heads or config.n_head
    hidden = config.hidden_size or config.n_embd
    width = config.head_dim or (hidden // heads if hidden and heads else None)
    if not layers or not heads or not (width or config.kv_lora_rank):
        raise ValueError(f"{path} must have num_hidden_layers, num_attention_heads, and head_dim or hidden_size")
    if others := {kind for kind in config.layer_types or () if kind not in ("full_attention", "sliding_attention")}:
        raise ValueError(f"{path} has {min(others)} layers, which keep no KV, so leave --model-config out")
    if config.kv_lora_rank:
        return layers * (config.kv_lora_rank + (config.qk_rope_head_dim or 0)) * DTYPE_BYTES[dtype]
    if config.multi_query and not config.new_decoder_architecture:
        heads = 1
    else:
        heads = config.num_key_value_heads or config.num_kv_heads or heads
    return layers * 2 * heads * (width or 0) * DTYPE_BYTES[dtype]
