"""Turning a request's settings into arguments of ``generate``."""

from typing import Any

import torch
import transformers

from ..models import LEAST_TEMPERATURE
from .bodies import RequestBody

# The model's own settings may ask for several answers, and a request gets one.
_ONE_ANSWER: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1}


class _SeededDraw:
    """A logits processor that draws the next token, and leaves ``generate`` no other to choose.

    ``generate`` draws from PyTorch's global generator, which all running requests share. This has one of its own.
    """

    def __init__(self, seed: int, device: torch.device, settings: dict[str, Any]) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        warpers: dict[str, Any] = {
            "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
            "top_k": transformers.TopKLogitsWarper,
            "top_p": transformers.TopPLogitsWarper,
            "min_p": transformers.MinPLogitsWarper,
        }
        self._warp = transformers.LogitsProcessorList(
            warper(settings[name]) for name, warper in warpers.items() if settings.get(name)
        )

    def __call__(self, input_ids: Any, scores: Any) -> torch.Tensor:
        token = torch.multinomial(self._warp(input_ids, scores).softmax(-1), 1, generator=self._generator)
        return torch.full_like(scores, -torch.inf).scatter(1, token, 0)


def generate_arguments(settings: dict[str, Any], body: RequestBody, model: Any) -> dict[str, Any]:
    """``settings`` are those that transformers has taken from the body and from the model's generation config."""
    given = _ONE_ANSWER | {name: value for name, value in settings.items() if value not in (None, [], {})}
    if bias := given.get("sequence_bias"):
        given["sequence_bias"] = {tokens: float(amount) for tokens, amount in bias.items()}
    seed, samples = given.pop("seed", None), given.pop("do_sample", False)
    if body.temperature is not None:  # transformers would ignore it for a model that does not sample by default.
        samples = body.temperature >= LEAST_TEMPERATURE
    # Where the model sets no top_k, generate would take 50. OpenAI's API has no such limit.
    sampling = {"top_k": 0} | {name: given.pop(name) for name in ("temperature", "top_k", "top_p") if name in given}
    if not samples or body.top_p == 0:
        return given | {"do_sample": False}
    if seed is None:
        return given | sampling | {"do_sample": True}
    draw = _SeededDraw(seed, model.device, sampling | {"min_p": model.generation_config.min_p})
    return given | {"do_sample": False, "logits_processor": [draw]}
