PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export TEST_DDPW6 := $(abspath $(VENV))/ddpw6

.PHONY: demo test quick lint bench faults gpu

demo: $(VENV)/.demo
	RANKTRACK_BACKEND=mlflow $(BIN)/python -m ranktrack_integrations.mnist --nproc 2 --epochs 3
	@echo "To open the run in MLflow:"
	@echo "  $(BIN)/mlflow ui --backend-store-uri $${MLFLOW_TRACKING_URI:-sqlite:///$(CURDIR)/mlflow.db}"

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal

quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults

# Installs nothing, so that it checks the torch that $(PYTHON) has. That needs pytest and our dependencies too.
gpu: export PYTHONPATH := $(CURDIR)/trackers$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest --noconftest -v \
		-W ignore::pytest.PytestConfigWarning tests/worker/test_cuda.py
	$(PYTHON) -m benchmarks cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[mlflow,mnist]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	@# A second ddpw, beside the first. It asks for Python 3.12, but runs on 3.11.
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --ignore-requires-python --target $(TEST_DDPW6) "ddpw==6.2.*"
	touch $@
