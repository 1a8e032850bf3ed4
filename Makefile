PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check lint

demo: .venv/installed
	$(BIN)/vqa-pipe demo

test: .venv/installed
	$(BIN)/pytest -n 2

# The quick checks between commits.
check: lint
	$(BIN)/pytest -n 2 -q -m "not slow"

# mypy and import-linter must find the checkout under the name it is installed as.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/names && ln -sfn "$(CURDIR)" .venv/names/vqa_pipe
	cd .venv/names && MYPYPATH=. ../bin/mypy --config-file vqa_pipe/pyproject.toml \
		-m vqa_pipe.cli -p vqa_pipe.pipeline -p vqa_pipe.models
	PYTHONPATH=.venv/names $(BIN)/lint-imports --no-cache --no-logo

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
