"""Writes the dashboards and rules. Run it at the top of the repository, as ``make generate`` does."""

from pathlib import Path

from .capacity import capacity
from .layers import layers
from .misses import misses
from .overview import overview
from .rules import rules
from .tiers import tiers

# A chart can read only its own folder, and Helm warns at every link that leaves it, so it gets a copy.
FOLDERS = ("dashboards", "helm/kvgauge/files")


def files() -> dict[str, str]:
    made = {f"grafana/{board.__name__}.json": board() for board in (overview, misses, tiers, layers, capacity)}
    made["prometheus/rules.yml"] = rules()
    return {f"{folder}/{name}": text for folder in FOLDERS for name, text in made.items()}


if __name__ == "__main__":
    for name, text in files().items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
