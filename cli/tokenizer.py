"""Loading a tokenizer by itself, without PyTorch."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from .models import is_local


def load_tokenizer(name: str) -> Any:
    """The tokenizer and chat template of a Hugging Face model, or of a folder."""
    if not importlib.util.find_spec("transformers"):
        raise click.ClickException(
            "--tokenizer needs the tokenizer extra, which does not include PyTorch.\n"
            "Install kvgauge again the same way, with [tokenizer] added:\n"
            "  pip install '.[tokenizer]'                   # in a checkout"
        )
    alone = os.path.exists(f"{name}/tokenizer.json")  # noqa: PTH110 (Path.exists raises on a name that is too long)
    local = is_local(name, "tokenizer.json" if alone else "tokenizer_config.json")
    # Otherwise transformers says that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    with _hidden("torch"):
        import transformers

        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, local_files_only=local, trust_remote_code=False
            )
        except Exception as error:  # transformers, the hub and tokenizers each have their own errors.
            reason = " ".join(str(error).split())[:300] or type(error).__name__
            raise click.ClickException(f"cannot load the tokenizer {name}: {reason}") from None
    # With no vocabulary file, transformers makes an empty tokenizer of the model's kind.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise click.ClickException(f"{name} has no vocabulary: save the model's tokenizer.json into the same folder")
    return tokenizer


@contextlib.contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Make a module look uninstalled. transformers imports PyTorch if it finds it, and looks for it only once."""
    hide = module not in sys.modules
    if hide:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules[module]
