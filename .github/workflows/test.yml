name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }} (${{ matrix.zeromq }} ZeroMQ)
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test-torch, test-tensorflow, test-mxnet, test-legacy, test-cuda, test-across]
        zeromq: [bundled]
        include:
          # The images link the system's ZeroMQ.
          - {target: env-torch suite-on_byteps, zeromq: system}
    container:
      # Debian 12, whose own Python is 3.11, with the legacy stack's 3.7 beside it.
      image: python:3.7-bookworm
      # Some tests make network namespaces, and some leave orphans for an init to collect.
      options: --privileged --init
    env:
      PYTHON: /usr/bin/python3
      BYTEPS_BUNDLED_ZMQ: ${{ matrix.zeromq == 'bundled' && '1' || '0' }}
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/grace_dl
          key: ${{ matrix.target }}-${{ hashFiles('patches/**', 'requirements/**', 'grace_dl/upstream/**') }}
          restore-keys: ${{ matrix.target }}-
      - run: ci/install_packages.sh
      - if: matrix.zeromq == 'system'
        run: apt-get update && apt-get install --yes --no-install-recommends libzmq3-dev
      - run: make ${{ matrix.target }}

  package:
    name: package on Python ${{ matrix.python }} with torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.7", torch: 1.13.1, checks: wheel}
          - {python: "3.11", torch: 2.13.0, checks: wheel horovod}
          - {python: "3.14", torch: 2.14.1, checks: git}
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --privileged --init
    env:
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: ci/install_packages.sh
      - run: git config --global --add safe.directory '*'
      - run: python -m venv /opt/venv && /opt/venv/bin/pip install torch==${{ matrix.torch }}
      - run: ci/check_package.sh /opt/venv ${{ matrix.checks }}

  hosted-files:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: |
          conda create --yes --prefix "$RUNNER_TEMP/tools" --override-channels --channel conda-forge actionlint docker-compose
          echo "$RUNNER_TEMP/tools/bin" >> "$GITHUB_PATH"
      - run: ci/lint_hosted.sh
