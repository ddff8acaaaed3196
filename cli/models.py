"""Loading a model and its tokenizer, with failures that a user can act on."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = ("auto", "float32", "float16", "bfloat16")
# Under this, sampling is the likeliest token anyway, and dividing by it can overflow.
LEAST_TEMPERATURE = 1e-5
_HUB_TIMEOUT = 10
_WEIGHTS = "model.safetensors"


def load_model(name_or_path: str, dtype: str = "auto", adapter: str | None = None) -> tuple[Any, Any]:
    """A causal or image-text language model, on CUDA where there is one, and its tokenizer.

    ``auto`` is the checkpoint's own dtype on CUDA, and float32 on a CPU, where half precision is most often slower.
    """
    import torch
    import transformers

    cuda = torch.cuda.is_available()
    local = is_local(name_or_path, "config.json")
    tokenizer = pretrained_tokenizer(name_or_path, local)
    try:
        config = transformers.AutoConfig.from_pretrained(name_or_path, local_files_only=local, trust_remote_code=False)
        only_with_images = (
            type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        auto = transformers.AutoModelForImageTextToText if only_with_images else transformers.AutoModelForCausalLM
        model: Any = auto.from_pretrained(
            name_or_path,
            dtype="float32" if dtype == "auto" and not cuda else dtype,
            local_files_only=local,
            trust_remote_code=False,
            adapter_kwargs={"local_files_only": local},  # Otherwise the search for an adapter still asks the hub.
        )
    except Exception as error:  # transformers, the hub and safetensors each have their own errors.
        raise click.ClickException(f"cannot load the model {name_or_path}: {_first_line(error)}") from None
    if adapter:
        model = _with_adapter(model, adapter)
    try:
        return model.to("cuda" if cuda else "cpu").eval(), tokenizer
    except torch.OutOfMemoryError:
        raise click.ClickException(f"{name_or_path} does not fit in the GPU's memory: choose a smaller model") from None


def pretrained_tokenizer(name: str, local: bool) -> Any:
    """The tokenizer and chat template of a model. Unless there is a terminal, this also ends all progress bars."""
    import transformers

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local, trust_remote_code=False)
    except Exception as error:  # transformers, the hub and tokenizers each have their own errors.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise click.ClickException(f"cannot load the tokenizer of {name}: {reason}") from None
    # With no vocabulary file, transformers makes an empty tokenizer of the model's kind.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) or not tokenizer.encode("a", add_special_tokens=False):
        raise click.ClickException(f"{name} has no tokenizer: save the model's tokenizer.json into the same folder")
    return tokenizer


def context_limit(model: Any) -> int | None:
    """The most tokens that the model has positions for. Dynamic RoPE stretches to any number."""
    config = model.config.get_text_config(decoder=True)
    stretches = "dynamic" in str(getattr(config, "rope_parameters", ""))
    return None if stretches else getattr(config, "max_position_embeddings", None)


def check_ids(model: Any, ids: Any) -> None:
    if (highest := int(ids.max())) >= (known := model.get_input_embeddings().num_embeddings):
        raise click.ClickException(
            f"the tokenizer gives the id {highest}, and the model has only {known}: save the two together"
        )


def _with_adapter(model: Any, adapter: str) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise click.ClickException("an adapter needs peft: pip install peft") from None
    local = is_local(adapter, "adapter_config.json")
    try:
        return PeftModel.from_pretrained(model, adapter, local_files_only=local)
    except Exception as error:
        raise click.ClickException(f"cannot load the adapter {adapter}: {_first_line(error)}") from None


def is_local(name: str, file: str) -> bool:
    """Whether to load without the hub. The hub is tried once here, because its client would retry for minutes."""
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

    if os.path.exists(name):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if not (Path(name) / file).is_file():
            raise click.ClickException(f"{name} has no {file}: name the folder that save_pretrained wrote")
        return True
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = isinstance(hub.try_to_load_from_cache(name, file), str)
        url = hub.hf_hub_url(name, file)
    except HFValidationError:
        raise click.ClickException(f"{name} is neither a folder nor a Hugging Face name such as owner/model") from None
    try:
        hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT)
    except Exception as error:
        if cached:
            return True
        if isinstance(error, GatedRepoError):
            problem = "it is gated. Accept its terms on Hugging Face, and log in with `hf auth login`"
        elif isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            problem = "there is no such folder, and Hugging Face has no such model. Check the name, or `hf auth login`"
        else:
            problem = (
                f"Hugging Face cannot be reached ({_first_line(error)}). Check the network, or name a local folder"
            )
        raise click.ClickException(f"cannot load {name}: {problem}") from None
    return False


def download_size(name: str) -> int | None:
    """The bytes of a hub model's weights, or ``None`` if they are cached already or are not one safetensors file."""
    import huggingface_hub as hub

    if isinstance(hub.try_to_load_from_cache(name, _WEIGHTS), str):
        return None
    try:
        return hub.get_hf_file_metadata(hub.hf_hub_url(name, _WEIGHTS), timeout=_HUB_TIMEOUT).size
    except Exception:  # Loading the model gives the error, if it matters.
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
