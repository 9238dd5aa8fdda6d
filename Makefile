PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: run test test-all lint lint-js deploy

run: .venv/.run
	$(BIN)/vlmdemo serve $(ARGS)

test: .venv/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: .venv/.dev
	$(PYTEST) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-js: node_modules/.installed
	node_modules/.bin/eslint vlmdemo

deploy: .venv/.run
	$(BIN)/python scripts/deploy.py --space '$(SPACE)' $(if $(HARDWARE),--hardware '$(HARDWARE)') \
		$(if $(SETTINGS),--settings '$(SETTINGS)') $(if $(DRY_RUN),--dry-run '$(DRY_RUN)')

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vlmdemo needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[test,lint,decord]'
	@touch $@ .venv/.run

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	@touch $@
