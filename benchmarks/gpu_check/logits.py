"""The engine's logits against the stock cache's, within what bfloat16 itself makes uncertain."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import Cache

from benchmarks.caches import BLOCK_TOKENS, CacheBench

from .model import quarter, random_bench, whole
from .report import CheckLine, judged
from .size import CheckSize

CONTEXT = 8 * BLOCK_TOKENS
COMPARED = 16  # This many positions at the end of the prompt, and as many decoded ones.
# Two correct results, each with rounding errors of its own, are about 1.4 times that error apart.
ROUNDINGS_ALLOWED = 2


def check(size: CheckSize, folder: Path) -> Iterator[CheckLine]:
    bench = random_bench(size)
    ids = bench.ids(CONTEXT + 2 * COMPARED)
    stock = _logits(bench, ids, bench.stock())
    rounding = _distance(stock, _float32_logits(bench, ids))
    limit = ROUNDINGS_ALLOWED * rounding
    control = _distance(_logits(bench, with_a_wrong_block(ids), bench.stock()), stock)
    text = f"The stock cache is {rounding:.2%} from float32, so the limit is {limit:.2%}. One wrong block gives"
    yield judged(limit < control, f"{text} {control:.2%}.")

    on_disk: dict[str, Any] = {"disk": 2 * whole(CONTEXT), "path": folder}
    cases: list[tuple[str, dict[str, Any], tuple[bool, bool, int]]] = [
        # Each with whether it must read from the host and from disk, and the tokens that it must reuse.
        ("Everything on the device", {"device": whole(CONTEXT)}, (False, False, 0)),
        ("Three quarters on the host", {"device": quarter(CONTEXT), "host": whole(CONTEXT)}, (True, False, 0)),
        ("Three quarters on disk", {"device": quarter(CONTEXT), **on_disk}, (False, True, 0)),
        ("Reused from disk by a new engine", {"device": whole(CONTEXT), **on_disk}, (False, True, CONTEXT)),
    ]
    for name, budgets, expected in cases:
        with bench.engine(**budgets) as engine, engine.cache_for(ids[:, :-COMPARED]) as cache:
            reused = cache.get_seq_length()
            distance = _distance(_logits(bench, ids, cache), stock)
            moves = engine.report().residency
        assert moves is not None
        yield judged(distance <= limit, f"{name}: {distance:.2%} from the stock cache")
        if (bool(moves.host_promotions), bool(moves.disk_promotions), reused) != expected:
            read = f"read {moves.host_promotions} blocks from the host and {moves.disk_promotions} from disk"
            yield CheckLine("FAILED", f"That case did not run as meant: it {read}, and reused {reused} tokens.")


def with_a_wrong_block(ids: torch.Tensor) -> torch.Tensor:
    """The same tokens, but with the second block in place of the third."""
    wrong = ids.clone()
    wrong[:, 2 * BLOCK_TOKENS : 3 * BLOCK_TOKENS] = ids[:, BLOCK_TOKENS : 2 * BLOCK_TOKENS]
    return wrong


def _logits(bench: CacheBench, ids: torch.Tensor, cache: Cache) -> torch.Tensor:
    prompt = bench.logits(ids[:, cache.get_seq_length() : -COMPARED], cache, COMPARED)
    decoded = [bench.logits(token, cache) for token in ids[:, -COMPARED:].tensor_split(COMPARED, dim=1)]
    return torch.cat([prompt, *decoded]).float()


def _distance(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The length of the difference as a share of the reference's length, at the worst position. NaN if any is."""
    return float(((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).max())


class _Float32Linear(TorchFunctionMode):
    """Widens each linear layer's weights while they are used, since few cards hold the whole model in float32."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = (args[0], args[1].float(), *args[2:])
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _float32_logits(bench: CacheBench, ids: torch.Tensor) -> torch.Tensor:
    embeddings = bench.model.get_input_embeddings()(ids).float()
    with _Float32Linear():
        logits: torch.Tensor = bench.model(
            inputs_embeds=embeddings, use_cache=False, logits_to_keep=2 * COMPARED
        ).logits
    return logits[0]
