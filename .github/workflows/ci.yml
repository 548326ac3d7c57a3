name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu

defaults:
  run:
    shell: bash

jobs:
  linux:
    name: Linux, Python ${{ matrix.python }}, ${{ matrix.dependencies }} dependencies
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", dependencies: oldest }
          - { python: "3.12", dependencies: locked }
          - { python: "3.14", dependencies: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist hdf5-tools tinyproxy-bin
      - run: scripts/make-venv ${{ matrix.python }} ${{ matrix.dependencies }}
      - run: scripts/with-servers python -m pytest -n 2

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: scripts/make-venv 3.11 locked && echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - run: ruff check . && ruff format --check . && lint-imports
      - run: for platform in linux darwin win32; do mypy --platform "$platform"; done

  # Most of the other tests fork, or read /proc.
  portable:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.dependencies }} dependencies
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
        python: ["3.11", "3.14"]
        include:
          - { python: "3.11", dependencies: oldest }
          - { python: "3.14", dependencies: newest }
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: servers
          create-args: --override-channels --channel conda-forge minio-server
          init-shell: bash
      - run: scripts/make-venv ${{ matrix.python }} ${{ matrix.dependencies }}
      - run: uv run --no-sync python -m pytest tests/test_portable.py tests/test_schema.py tests/format/test_released.py
        shell: bash -el {0} # with MinIO's environment active

  compose:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      OBJDS_TEST_ENDPOINT: 127.0.0.1:9000
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: docker compose up --detach --wait
      - run: scripts/make-venv 3.11 locked
      - run: .venv/bin/python -m pytest tests/test_portable.py
      - run: docker compose logs
        if: failure()
