name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"
  OPENVINO_TELEMETRY_OPTOUT: "1"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, windows-11-arm, macos-latest]
        python: ["3.11", "3.14"]
        include:
          - os: windows-11-arm
            cc: clang # for the tests of native stacks
    env:
      CC: ${{ matrix.cc || 'gcc' }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[ort,test]"
      - run: python -m pytest -n 2
      - run: python -m pytest -n 2 -m slow

  resolve:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: pipx install uv && .ci/resolve

  webgpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: python -m pip install ".[webgpu,test]"
      - run: .ci/webgpu "$RUNNER_TEMP/gpu"
      - run: . "$RUNNER_TEMP/gpu/env" && python -m pytest -n 2 -m gpu
      - run: . "$RUNNER_TEMP/gpu/env" && SAFEORT_TEST_DEVICE=webgpu python -m pytest -n 2 tests/contract
