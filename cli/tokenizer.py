"""Loading a tokenizer by itself, without PyTorch."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from .models import is_local, pretrained_tokenizer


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
        return pretrained_tokenizer(name, local)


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
