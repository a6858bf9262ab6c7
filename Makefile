PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export TEST_DDPW6 := $(abspath $(VENV))/ddpw6

OLD_SDKS := $(abspath $(VENV))/oldest-sdks
OLD_TORCH := $(abspath $(VENV))/oldest-torch

.PHONY: demo test quick oldest oldest-sdks oldest-torch install install-oldest-sdks lint bench faults incidents gpu

demo: $(VENV)/.demo
	RANKTRACK_BACKEND=mlflow $(BIN)/python -m ranktrack_integrations.mnist --nproc 2 --epochs 3
	@echo "To see the run on one page, open this file in a browser:"
	@printf "  "; $(BIN)/ranktrack report latest -o "$${RANKTRACK_DIR:-runs}/demo.html"
	@echo "To open the run in MLflow:"
	@echo "  $(BIN)/mlflow ui --backend-store-uri $${MLFLOW_TRACKING_URI:-sqlite:///$(CURDIR)/mlflow.db}"

# The tests wait for other processes for much of their time, so there are more workers than cores.
WORKERS ?= 4
PYTEST = $(BIN)/pytest -n $(WORKERS) --dist worksteal
# With it, each process that a test starts would compile ranktrack and the test's module again.
unexport PYTHONDONTWRITEBYTECODE

test: $(VENV)/.dev
	$(PYTEST) --durations 20

quick: WORKERS = 2
quick: $(VENV)/.dev
	$(PYTEST) -m "not slow"

# The oldest supported versions go into folders of their own, which come first on the path.
oldest: oldest-sdks oldest-torch

oldest-sdks: install install-oldest-sdks
	PYTHONPATH=$(OLD_SDKS) $(BIN)/pytest -n 2 tests/backends/test_contract.py -k "each_backend and not tensorboard"

oldest-torch: $(VENV)/.oldest-torch
	PYTHONPATH=$(OLD_TORCH) $(PYTEST) tests/api tests/coordinator tests/faults tests/transport tests/worker

install: $(VENV)/.dev

install-oldest-sdks: $(VENV)/.oldest-sdks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults

incidents: $(VENV)/.dev
	$(BIN)/python -m benchmarks.incidents $(ARGS)

# Installs nothing, so that it checks the torch that $(PYTHON) has. That needs pytest and our dependencies too.
gpu: export PYTHONPATH := $(CURDIR)/trackers:$(CURDIR)/integrations$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	TEST_REAL_GPUS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest --noconftest -v \
		-W ignore::pytest.PytestConfigWarning tests/worker/test_cuda*.py
	$(PYTHON) -m benchmarks cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[mlflow,mnist,report]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	@# A second ddpw, beside the first. It asks for Python 3.12, but runs on 3.11.
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --ignore-requires-python --target $(TEST_DDPW6) "ddpw==6.2.*"
	touch $@

$(VENV)/.oldest-sdks: Makefile | $(BIN)/python
	@# They share the other dependencies with the newest SDKs, except for what mlflow 2 lacks or finds too new.
	@# wandb 0.28.0 overwrites the console of a resumed run, which the contract would notice.
	rm -rf $(OLD_SDKS)
	$(BIN)/python -m pip install --quiet --no-deps --target $(OLD_SDKS) \
		comet-ml==3.49.0 mlflow==2.22.0 mlflow-skinny==2.22.0 wandb==0.28.2 \
		"sqlalchemy==2.0.*" "protobuf==6.*" "importlib-metadata==8.*" zipp
	touch $@

$(VENV)/.oldest-torch: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --upgrade --target $(OLD_TORCH) torch==2.6.0
	touch $@
