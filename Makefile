# .venv is made with the Python that .python-version names, if that is installed and PYTHON is not given.
VENV_PYTHON := $(or $(PYTHON),$(shell command -v python$$(cat .python-version)),python3)
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check lint gpu-wheels gpu-check

demo: .venv/installed
	$(BIN)/vqa-pipe demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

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

# What a stock PyTorch image lacks. Fetch it where there is a network, for the Python of the machine with the GPU.
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
GPU_NEEDS := av click cloudpickle 'cykooz.resizer<5' donfig google-crc32c joblib msgspec numcodecs safetensors xxhash 'zarr<4' \
	iniconfig pluggy pytest pytest-timeout

gpu-wheels:
	rm -rf .gpu-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) --dest .gpu-wheels $(GPU_NEEDS)
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .gpu-wheels .

# It uses the machine's own Python and torch, and this checkout in place of the wheel's copy.
gpu-check: export PYTHONPATH := $(CURDIR)/.gpu-site
gpu-check:
	rm -rf .gpu-site
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target .gpu-site .gpu-wheels/*.whl
	rm -r .gpu-site/vqa_pipe && ln -s "$(CURDIR)" .gpu-site/vqa_pipe
	$(PYTHON) -m pytest -q -m "gpu or any_device" tests/test_any_device.py tests/models \
		tests/training/test_learning.py tests/training/test_runs.py
	$(PYTHON) -m benchmarks.gpu_check

.venv/installed: pyproject.toml
	test -d .venv || $(VENV_PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
