PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PACKAGES := $(patsubst %/py.typed,-p kvgauge.%,$(wildcard */py.typed))

.PHONY: demo test lint bench bench-engine generate install

demo: $(READY)
	$(BIN)/kvgauge demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# mypy does not know package-dir, so it reads the sources through a link that bears the namespace's name.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/kvgauge
	$(BIN)/mypy $(PACKAGES)

# The peers are Pushgateway, which .ci/install-tools installs, and kvcache-simulator.
bench: $(READY)
	$(BIN)/python -m benchmarks.sidecar scrape start idle
	$(BIN)/python -m benchmarks.upstreams

bench-engine: $(READY)
	$(BIN)/python -m benchmarks.engine

generate: $(READY)
	$(BIN)/python -m tests.generated
	$(BIN)/python -m kvgauge.dashboards

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvgauge needs Python 3.11 or newer: try make PYTHON=python3.11")'
	@echo "Installing kvgauge and PyTorch into $(VENV). The first run takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[engine,dev]'
	touch $@
