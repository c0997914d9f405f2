name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one is the default python3.
          python-version: |
            3.14
            3.13
            3.12
            3.11
      - name: Quickstart
        run: python3 -m venv .venv && .venv/bin/pip install -q . && .venv/bin/python examples/quickstart.py
      - name: Package lists, for promtool
        run: sudo apt-get update -qq
      - name: Tests
        run: bash .ci/run
