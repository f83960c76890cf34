# Tests on the three desktops, and builds what a release would hold. It publishes nothing.
name: build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  against-the-runtimes:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: sudo apt-get update && sudo apt-get install --yes libegl1 libgles2 libgl1
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: .ci/run

  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14, windows-2022]
    runs-on: ${{ matrix.os }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --locked
      - name: Build the archive
        run: |
          cargo install --locked --path . --no-track --root tf2lite
          cp -r README.md CHANGELOG.md docs models tf2lite
          mkdir dist
          tar -czf "dist/tf2lite-$RUNNER_OS-$RUNNER_ARCH.tar.gz" tf2lite
          tf2lite/bin/tf2lite convert models/digits.keras --verify -o digits.tflite
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.95"
          manylinux: auto
          args: --release --locked --out dist
      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl
          python -I -c "import tf2lite; tf2lite.convert('models/digits.keras', 'wheel.tflite')"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist

  sources:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: converter-tests/install
      - run: pipx run maturin sdist --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sources
          path: dist
