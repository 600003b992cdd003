# PURE=1 selects the interpreted build, installed editable: the quick loop for development.
# The compiled build is a plain install, so no .so file ever hides an edit in the checkout.
PYTHON ?= python3
VENV ?= .venv$(if $(PURE),-pure)
BIN := $(VENV)/bin
TESTS ?= tests
SOURCES := $(shell find runtime servers bench -type f -not -path '*/__pycache__/*' -not -path '*.egg-info/*')
TOOLS := $(CURDIR)/.tools
WITH_TOOLS := PATH="$(TOOLS)/bin:$(TOOLS)/erlang/bin:$(TOOLS)/node_modules/.bin:$$PATH" NODE_PATH="$(TOOLS)/node_modules"

.PHONY: install test lint bench bench-quick bench-full bench-actors gate soak tools tools-full clean

install: $(VENV)/installed

test: install $(VENV)/extra-dev
	$(WITH_TOOLS) $(BIN)/pytest -n 4 $(TESTS)

lint: $(VENV)/extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install $(VENV)/extra-bench tools
	$(WITH_TOOLS) $(BIN)/uvactor-bench run --out results $(ARGS)

bench-quick: install $(VENV)/extra-bench tools
	$(WITH_TOOLS) $(BIN)/uvactor-bench run --quick --out build/quick $(ARGS)

bench-full: install $(VENV)/extra-bench $(VENV)/extra-peers tools-full
	$(WITH_TOOLS) RAY_PYTHON="$(TOOLS)/ray/bin/python" $(BIN)/uvactor-bench run --full --out results $(ARGS)

bench-actors: install $(VENV)/extra-dev
	$(BIN)/pytest tests/bench/test_actor_workloads.py --benchmark-enable --benchmark-only

gate: install $(VENV)/extra-bench
	$(BIN)/uvactor-bench gate --base $$(cat results/gate-base) $(ARGS)

soak: install $(VENV)/extra-dev
	$(BIN)/python -m tests.soak --seconds 600
	$(BIN)/python -m tests.runtime.durable.fault_injection --seconds 600

tools:
	@scripts/get-tools .tools

tools-full: | $(BIN)/uv
	@UV=$(BIN)/uv scripts/get-tools .tools full

clean:
	rm -rf build dist .venv* .tools */*.egg-info *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed: pyproject.toml setup.py $(if $(PURE),,$(SOURCES)) | $(BIN)/uv
	rm -rf build/lib.*
	UVACTOR_PURE=$(PURE) $(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --reinstall-package uvactor $(if $(PURE),--editable) .
	@touch $@

$(VENV)/extra-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --requirements pyproject.toml --extra $*
	@touch $@
