"""How large a model and a context the check uses."""

from dataclasses import dataclass, replace
from typing import NamedTuple

GIB = 2**30
PREFILL_SECONDS = 3  # The steps prefill the context about 15 times.


@dataclass(frozen=True)
class CheckSize:
    """A Llama model in bfloat16, its device and its context. The defaults are the shape of Llama 3 8B."""

    device: str = "cuda:0"
    tokens: int = 32768
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    mlp_size: int = 14336
    vocabulary: int = 128256
    copy_bytes: int = GIB // 4

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def restart_tokens(self) -> int:
        """Fewer than the context, so that a slow disk can write them in time."""
        return min(self.tokens, 8192)

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * 2

    @property
    def layer_weights(self) -> int:
        return self.width * (2 * self.width + 2 * self.kv_heads * self.head_size + 3 * self.mlp_size)

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + 2 * self.vocabulary * self.width


TINY = CheckSize(
    "cpu", 4096, layers=2, heads=4, kv_heads=2, head_size=16, mlp_size=128, vocabulary=1000, copy_bytes=2**22
)


class MachineRoom(NamedTuple):
    """What is free on a machine with a GPU, in bytes, and what its card can do in bfloat16."""

    card: int
    ram: int
    disk: int
    flops: float
    fused_attention: bool


def shortages(size: CheckSize, room: MachineRoom) -> list[str]:
    """What the machine has too little of for this size."""
    kv = size.tokens * size.token_bytes
    activations = size.tokens * (3 * size.mlp_size + 6 * size.width) * 2
    if not room.fused_attention:
        activations += 3 * size.heads * size.tokens**2 * 4
    # The reference for the logits copies one matrix at a time to float32, and the output's is the largest.
    working = max(activations, size.vocabulary * size.width * 4) + GIB
    prefill = 2 * size.layers * size.tokens * (size.layer_weights + size.tokens * size.width)
    enough = {
        # Decoding holds the stock cache, one engine with the whole context and one with a quarter.
        "GPU memory": 2 * size.weights + 2.5 * kv + working <= room.card,
        # The offloaded cache's pinned buffers are rounded up to powers of two, and PyTorch keeps them.
        "RAM": 5 * kv + GIB <= room.ram,
        "disk space": 3 * size.restart_tokens * size.token_bytes <= room.disk,
        "GPU speed": prefill <= PREFILL_SECONDS * room.flops,
    }
    return [name for name, suffices in enough.items() if not suffices]


def largest_size(room: MachineRoom) -> CheckSize:
    """Shorten the context to 8,192 tokens, then take layers away, and then shorten it further, until it fits."""
    full = CheckSize()
    sizes = [
        *(replace(full, tokens=tokens) for tokens in (32768, 16384)),
        *(replace(full, tokens=8192, layers=layers) for layers in range(full.layers, 1, -1)),
        *(replace(full, tokens=tokens, layers=2) for tokens in (4096, 2048)),
    ]
    for size in sizes:
        if not (lacking := shortages(size, room)):
            return size
    raise RuntimeError(f"there is too little {' and '.join(lacking)} even for two layers: stop other programs")
