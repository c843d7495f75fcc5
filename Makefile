PYTHON ?= python3
BIN := .venv/bin
COMPILE := $(BIN)/python -m compileall -q broker policies audit adapters

.PHONY: demo test lint bench constraints

demo: .venv/installed
	@$(BIN)/sayso demo

# The tests with the TypeScript client and the npm servers are skipped where there is no npm.
# They start many brokers, each of which would compile the source anew where Python may not cache it.
test: .venv/installed-dev $(if $(shell command -v npm),tests/node/node_modules/.installed)
	@$(COMPILE)
	$(BIN)/pytest -q -n auto $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	@$(COMPILE)
	$(BIN)/python -m benchmarks.waits
	$(BIN)/python -m benchmarks.contracts
	$(BIN)/python -m benchmarks.peers $(ARGS)

constraints: .venv/installed-dev
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate -o constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Sayso needs Python 3.11 or later: make PYTHON=python3.11" * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing Sayso into .venv, once. This takes up to a minute.'
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	@touch $@ .venv/installed

tests/node/node_modules/.installed: tests/node/package.json
	cd tests/node && npm install --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@
