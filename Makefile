PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/conda/bin:$(PATH)

.PHONY: demo test test-full lint docs bench tools clean

demo: .venv/.demo
	$(BIN)/python examples/demo/demo.py

test: lint
	$(BIN)/python -m compileall -q scripts
	$(BIN)/pytest -n 3 --dist worksteal

test-full: lint
	$(BIN)/python tests/support/rig/rocm7.py
	$(BIN)/python -m compileall -q scripts
	$(BIN)/pytest -n 2 --dist worksteal -m "full or not full" --timeout 1800

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/zizmor --offline --quiet .github actions examples
	$(BIN)/python tests/support/install_tools.py --run actionlint
	$(BIN)/python tests/support/validator.py

docs: .venv/.dev
	$(BIN)/python tests/support/reference.py

bench: tools
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/replay.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/reports.py
	$(BIN)/python benchmarks/native.py
	$(BIN)/python benchmarks/stages.py

tools: .venv/.dev
	$(BIN)/python tests/support/install_tools.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . pytest
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.demo

clean:
	rm -rf .venv .tools rocm-ci-results
