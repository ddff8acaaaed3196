PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DEMO_READY := $(VENV)/.installed-demo
SIDECAR_READY := $(VENV)/.installed-sidecar
PACKAGES := $(patsubst %/py.typed,-p kvgauge.%,$(wildcard */py.typed))

.PHONY: demo demo-fleet test test-models test-live test-dashboards test-node lint bench bench-engine gpu-check generate install

demo: $(DEMO_READY)
	$(BIN)/kvgauge demo $(ARGS)

demo-fleet: $(SIDECAR_READY)
	$(BIN)/kvgauge demo --fleet $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Tries every model type of the installed transformers, and rewrites docs/models.md.
test-models: $(READY)
	$(BIN)/python -m tests.models

# Each variable names a virtual environment that has that engine. docs/events-design.md says how to make them.
test-live: $(READY)
	$(if $(LIVE_VLLM)$(LIVE_SGLANG),,$(error name an environment: make test-live LIVE_VLLM=FOLDER LIVE_SGLANG=FOLDER))
	LIVE_VLLM=$(abspath $(LIVE_VLLM)) LIVE_SGLANG=$(abspath $(LIVE_SGLANG)) $(BIN)/pytest -s tests/live $(ARGS)

# The digests are written last, so they are of dashboards that passed. A quick test compares the JSON with them.
test-dashboards: $(READY) build/npm/node_modules/.package-lock.json
	rm -rf build/dashboards
	$(BIN)/pytest tests/grafana
	NODE_PATH=build/npm/node_modules node tests/grafana/shrink.js build/dashboards/overview.png docs/dashboard-overview.png
	NODE_PATH=build/npm/node_modules node tests/grafana/shrink.js build/dashboards/misses.png docs/dashboard-misses.png
	sha256sum dashboards/grafana/*.json > tests/grafana/checked.sha256

build/npm/node_modules/.package-lock.json: $(addprefix tests/grafana/,package.json package-lock.json .npmrc)
	mkdir -p build/npm && cp $^ build/npm
	cd build/npm && npm ci --no-audit --no-fund --loglevel=error

# The chart on a real kubelet, in QEMU. With CI set, a missing program is an error and skips nothing.
test-node: $(READY)
	CI=true $(BIN)/pytest -s -v --timeout=3600 tests/node $(ARGS)

# mypy does not know package-dir, so it reads the sources through a link that bears the namespace's name.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/kvgauge
	$(BIN)/mypy $(PACKAGES)

# The peers are Pushgateway and Prometheus, which .ci/install-tools installs, and kvcache-simulator.
bench: $(READY)
	$(BIN)/python -m benchmarks.sidecar scrape status largest start idle decoding
	$(BIN)/python -m benchmarks.upstreams
	$(BIN)/python -m benchmarks.events
	$(BIN)/python -m benchmarks.fleet

# Its remote tier is a Valkey, which .ci/install-tools installs.
bench-engine: $(READY)
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.engine

# Installs nothing if it finds a Python that has these packages. A PYTHON that you give is tried first. That one need
# not have kvgauge, which is read from this checkout through a link, beside a file that gives its version.
GPU_CHECK_NEEDS := torch transformers safetensors xxhash msgspec pynvml prometheus_client pytest pytest_timeout hypothesis
GPU_CHECK_PYTHONS = $(if $(filter file,$(origin PYTHON)),$(BIN)/python $(PYTHON),$(PYTHON) $(BIN)/python)
lacking = $(shell $(1) -c 'import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))' \
	$(GPU_CHECK_NEEDS) 2>/dev/null || echo Python)
gpu-check: FOUND = $(firstword $(foreach each,$(GPU_CHECK_PYTHONS),$(if $(call lacking,$(each)),,$(each))))
gpu-check:
	@$(if $(FOUND),,echo "$(PYTHON) lacks $(call lacking,$(PYTHON))." && $(MAKE) install)
	@mkdir -p build/gpu-check/kvgauge.dist-info && ln -sfn ../.. build/gpu-check/kvgauge
	@(echo 'Name: kvgauge'; sed -n 's/^version = "\(.*\)"/Version: \1/p' pyproject.toml) > build/gpu-check/kvgauge.dist-info/METADATA
	@PYTHONPATH="$(CURDIR)/build/gpu-check$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(FOUND),$(BIN)/python) -m benchmarks.gpu_check

generate: $(READY)
	$(BIN)/python -m tests.generated
	$(BIN)/python -m kvgauge.dashboards

install: $(READY)

# The argument is what pip installs.
define pip-install
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvgauge needs Python 3.11 or newer: try make PYTHON=python3.11")'
test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
$(BIN)/pip install --quiet --constraint constraints.txt --editable '$(1)'
endef

# The first argument is the extras to install, and the second is the size of all but PyTorch, in MB.
define pip-install-with-torch
@echo "Installing kvgauge[$(1)] into $(VENV). Unless pip has them cached, this downloads about $(2) MB and PyTorch."
@echo "PyTorch takes 190 MB as a CPU build, or about 3 GB with the CUDA libraries that pip adds on Linux by default."
$(call pip-install,.[$(1)])
endef
comma := ,

$(SIDECAR_READY): pyproject.toml constraints.txt
	@echo "Installing kvgauge into $(VENV), without PyTorch."
	$(call pip-install,.)
	touch $@

$(DEMO_READY): pyproject.toml constraints.txt
	$(if $(findstring --tiny,$(ARGS)),,@echo "After the install below, the demo downloads its model. The default one takes 270 MB.")
	$(call pip-install-with-torch,engine,70)
	touch $@ $(SIDECAR_READY)

$(READY): pyproject.toml constraints.txt
	$(call pip-install-with-torch,engine$(comma)dev,160)
	touch $@ $(DEMO_READY) $(SIDECAR_READY)
