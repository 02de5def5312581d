BIN := .venv/bin
# Creates .venv with the Python of .python-version, and returns at once if it is up to date.
INSTALL := bash launch/install.sh --editable
UV := bash launch/uv.sh
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
# uv compiles no bytecode when it installs, so without .pyc files every process would compile every import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow test-exhaustive test-peers test-gpu benchmark-gpu lint
# The targets share .venv.
.NOTPARALLEL:

quickstart:
	$(INSTALL) ''
	$(BIN)/sae-jax train --config=quickstart --out=runs/quickstart

test:
	$(INSTALL) test
	$(PYTEST)

test-slow:
	$(INSTALL) test
	$(PYTEST) -m 'slow and not exhaustive and not peers'

test-exhaustive:
	$(INSTALL) test
	$(PYTEST) -m exhaustive

# SkyPilot's pins clash with ours, and only its parser is needed.
test-peers:
	$(INSTALL) test,peers
	$(UV) venv --quiet --clear .venv-skypilot
	$(UV) pip install --quiet --python .venv-skypilot/bin/python 'skypilot>=0.15.0,<0.16'
	SKYPILOT_PYTHON="$(CURDIR)/.venv-skypilot/bin/python" $(PYTEST) -m peers

# One process, because JAX reserves most of the GPU's memory.
test-gpu:
	$(INSTALL) cuda,test
	$(BIN)/pytest -q --platform=gpu -m accelerator

benchmark-gpu:
	$(INSTALL) cuda,peers
	$(BIN)/python experiments/benchmarks/gpu_step.py

lint:
	$(INSTALL) lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
