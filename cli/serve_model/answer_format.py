"""Deciding whether transformers may parse a model's answers for reasoning and tool calls."""

import logging
from typing import Any

from transformers import PreTrainedConfig
from transformers.cli.serving.utils import get_response_template

logger = logging.getLogger(__name__)


def config_for_parser(config: Any, tokenizer: Any) -> Any:
    """The config from which transformers guesses the format of the answers, or a blank one if that guess is wrong.

    It guesses by the model's type, but a fine-tuned model may have another chat template. The parser would then find no
    start of an answer, and would return the whole prompt as a part of it.
    """
    guess = get_response_template(None, config)
    if not guess or not tokenizer.chat_template or getattr(tokenizer, "response_template", None):
        return config
    try:
        question = [{"role": "user", "content": "Hello"}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    except Exception:  # A chat template can raise anything. Each request will be told what.
        prompt = ""
    starts = guess["start_anchor"]
    if any(start in prompt for start in ([starts] if isinstance(starts, str) else starts)):
        return config
    logger.warning(
        "the chat template is not the usual one for %s, so reasoning and tool calls stay in the answer's text",
        config.model_type,
    )
    return PreTrainedConfig()
