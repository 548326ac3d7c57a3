# Each target does its own set-up: Python packages go to .venv, programs to .tools.

PYTHON ?= python3
TORCH ?= torch==2.13.0
ARGS ?=
# More than the cores of a small machine, since many tests wait for a server or a timeout.
JOBS ?= 3

BIN := .venv/bin

.PHONY: test test-slow sweep demo bench lint

test: .venv/.dev
	scripts/with-servers $(BIN)/python -m pytest -n $(JOBS) -m 'not slow' $(ARGS)

test-slow: .venv/.dev
	scripts/with-servers $(BIN)/python -m pytest -n $(JOBS) -m slow $(ARGS)

# Every fault at every request of every operation. The tests run a sample.
sweep: .venv/.dev
	OBJDS_SWEEP=all scripts/with-servers $(BIN)/python -m pytest -s tests/faults/test_sweep.py $(ARGS)

demo: .venv/.examples
	$(BIN)/python examples/digits.py $(ARGS)

bench: .venv/.dev
	scripts/with-servers $(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# First and alone, so that no other package picks the release.
.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "objds needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	@touch $@

.venv/.dev .venv/.examples: .venv/.%: .venv/.torch pyproject.toml
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
