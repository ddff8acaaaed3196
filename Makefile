PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DEMO_READY := $(VENV)/.installed-demo
PACKAGES := $(patsubst %/py.typed,-p kvgauge.%,$(wildcard */py.typed))

.PHONY: demo test test-live lint bench bench-engine generate install

demo: $(DEMO_READY)
	$(BIN)/kvgauge demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Each variable names a virtual environment that has that engine. docs/events-design.md says how to make them.
test-live: $(READY)
	$(if $(LIVE_VLLM)$(LIVE_SGLANG),,$(error name an environment: make test-live LIVE_VLLM=FOLDER LIVE_SGLANG=FOLDER))
	LIVE_VLLM=$(abspath $(LIVE_VLLM)) LIVE_SGLANG=$(abspath $(LIVE_SGLANG)) $(BIN)/pytest -s tests/live $(ARGS)

# mypy does not know package-dir, so it reads the sources through a link that bears the namespace's name.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/kvgauge
	$(BIN)/mypy $(PACKAGES)

# The peers are Pushgateway and Prometheus, which .ci/install-tools installs, and kvcache-simulator.
bench: $(READY)
	$(BIN)/python -m benchmarks.sidecar scrape start idle decoding
	$(BIN)/python -m benchmarks.upstreams
	$(BIN)/python -m benchmarks.events
	$(BIN)/python -m benchmarks.fleet

bench-engine: $(READY)
	$(BIN)/python -m benchmarks.engine

generate: $(READY)
	$(BIN)/python -m tests.generated
	$(BIN)/python -m kvgauge.dashboards

install: $(READY)

# The first argument is the extras to install, and the second is the size of all but PyTorch, in MB.
define pip-install
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvgauge needs Python 3.11 or newer: try make PYTHON=python3.11")'
@echo "Installing kvgauge[$(1)] into $(VENV). Unless pip has them cached, this downloads about $(2) MB and PyTorch."
@echo "PyTorch takes 190 MB as a CPU build, or about 3 GB with the CUDA libraries that pip adds on Linux by default."
test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(1)]'
endef
comma := ,

$(DEMO_READY): pyproject.toml constraints.txt
	$(if $(findstring --tiny,$(ARGS)),,@echo "After the install below, the demo downloads its model. The default one takes 270 MB.")
	$(call pip-install,engine,70)
	touch $@

$(READY): pyproject.toml constraints.txt
	$(call pip-install,engine$(comma)dev,160)
	touch $@ $(DEMO_READY)
