"""The docs' table of models."""

import transformers

from tests.generated import code, markdown_table
from tests.models.settings import UNBUILDABLE
from tests.models.tiny import TYPES
from tests.support.tools import ROOT

PAGE = ROOT / "docs/models.md"
_INTRODUCTION = """\
# Models

<!-- Made by `make test-models`. -->

This page lists what [the engine](engine.md) does with each model type of transformers {version}. A checkpoint's type is
the `model_type` in its `config.json`. A causal type loads with `AutoModelForCausalLM`, and an image-text type with
`AutoModelForImageTextToText`.

`make test-models` builds a tiny random model of each type, in float32 on a CPU. It runs a prompt cold, repeated, with
another question, in a padded batch, over three tiers and after a restart. A type is exact with reuse if its logits are
always within 1e-4 of the stock cache's, and if it reuses all but at most one prefill chunk of the shared text. The
bound is 1e-3 for `bailing_hybrid`, whose own rounding is larger. A tiny model has each kind of layer of its type, but
not every setting of a real checkpoint, so check yours with [`kvgauge verify`](engine.md#kvgauge-verify).

{summary}
transformers' own auto classes cannot build {unbuildable}, so those were not tried.

## Exact with reuse

- **Gathers whole layers** means that the engine cannot replace the model's attention. It assembles one layer's KV at a
  time, so working memory grows with the context.
- **Padded rows do not reuse** means that padding changes the model's KV, so a padded row counts as `bypassed`.
  In Llama 4 that begins only at the token `floor_scale`, which is 8,192 in real checkpoints.
- **Text before an image is reused** is noted where that has been tested with an image. On the other image-text types, a
  prompt with an image counts as `bypassed` as a whole.

"""


def models_page(outcomes):
    """``outcomes`` has the outcome of each task and type."""
    refusals = {}
    for (_, model_type), outcome in outcomes.items():
        if outcome.refusal:
            # What a model raised on a plain cache is in its own words.
            refusals.setdefault(outcome.refusal.partition(" (")[0], set()).add(model_type)
    counts = []
    for task, types in TYPES.items():
        refused = [bool(outcome.refusal) for (its_task, _), outcome in outcomes.items() if its_task == task]
        counts.append((task, *map(str, (len(types), refused.count(False), refused.count(True)))))
    exact = [
        (code([model_type]), task, ", ".join(outcome.layers), "; ".join(outcome.notes))
        for (task, model_type), outcome in sorted(outcomes.items(), key=lambda item: item[0][::-1])
        if not outcome.refusal
    ]
    summary = markdown_table(["Task", "Types", "Exact with reuse", "Refused"], counts)
    return (
        _INTRODUCTION.format(version=transformers.__version__, summary=summary, unbuildable=code(sorted(UNBUILDABLE)))
        + markdown_table(["Type", "Task", "Layers", "Notes"], exact)
        + "\n## Refused\n\nCreating an engine raises `UnsupportedError`, with the model's name and this reason.\n\n"
        + markdown_table(["Reason", "Types"], [(why, code(sorted(types))) for why, types in sorted(refusals.items())])
    )
