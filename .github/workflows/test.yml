name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Install the CPU build of torch, since the default one for Linux brings several GB of CUDA
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      - name: Require Chromium, since the browser tests are skipped without it
        run: chromium --version
      - run: make test
