# Each target does its own set-up: Python packages go to .venv, at the versions in constraints.txt, and programs to .tools.

PYTHON ?= python3
TORCH ?= torch==2.13.0
ARGS ?=
# More than the cores of a small machine, since many tests wait for a server or a timeout.
JOBS ?= 3

# The tests start hundreds of processes, each of which would compile objds again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: test test-slow test-newest sweep demo bench lint lock

test: .venv/.dev
	scripts/with-servers $(BIN)/python -m pytest -n $(JOBS) -m 'not slow' $(ARGS)

test-slow: .venv/.dev
	scripts/with-servers $(BIN)/python -m pytest -n $(JOBS) -m slow $(ARGS)

# The whole suite, on today's release of everything but torch. TORCH=torch takes the newest of that too.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python $(PIP_INSTALL) '$(TORCH)'
	.venv-newest/bin/python $(PIP_INSTALL) --editable '.[dev]'
	VENV=.venv-newest scripts/with-servers python -m pytest -n $(JOBS) $(ARGS)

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

# After a change to the dependencies in pyproject.toml. ARGS=--upgrade moves all to their newest versions.
lock: .tools/uv/bin/uv
	PATH="$(CURDIR)/.tools/uv/bin:$$PATH" scripts/lock '$(TORCH)' $(ARGS)

.tools/uv/bin/uv:
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python $(PIP_INSTALL) uv

# First and alone, so that no other package picks the release.
.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "The locked versions need Python 3.11 to 3.14: pass PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt '$(TORCH)'
	@touch $@

.venv/.dev .venv/.examples: .venv/.%: .venv/.torch pyproject.toml constraints.txt
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@
