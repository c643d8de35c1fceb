# Builds the wheels and the sdist, and tests each wheel on its own system. It publishes nothing: the files are left as
# artifacts of the run.
name: release

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          post-cleanup: none
      - run: PATH=~/micromamba-bin:$PATH make wheel
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: dist-linux
          path: dist/
          if-no-files-found: error

  windows-and-macos:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
        # The wheel for 3.12 has the stable ABI, and serves every later Python.
        python: ["3.11", "3.12"]
    runs-on: ${{ matrix.system }}
    env:
      FOURSTROKE_CUDA: "OFF"
      MACOSX_DEPLOYMENT_TARGET: "14.0"
      # Python's macOS builds are for two kinds of CPU, and the wheel is for one.
      ARCHFLAGS: ${{ matrix.system == 'macos-15' && '-arch arm64' || '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip wheel --verbose --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.system }}-${{ matrix.python }}
          path: dist/
          if-no-files-found: error

  test:
    needs: [linux, windows-and-macos]
    # One system's failure should not hide the results of the others.
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, windows-2025, macos-15]
        python: ["3.11", "3.12", "3.14"]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      # The first command can take only our wheel. The second adds what that needs.
      - run: python -m pip install --no-index --no-deps --only-binary ':all:' --find-links dist fourstroke
      - run: python -m pip install fourstroke pytest hypothesis
      - run: fourstroke info
      - run: fourstroke run
      - run: fourstroke selftest
      - run: python -m pytest @packaging/wheel-tests.txt
      - run: python -m pip install torch
      - run: python -m pytest tests/python/test_{autograd,sdpa,flash_attn}.py
