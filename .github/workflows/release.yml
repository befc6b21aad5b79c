name: Release

# Builds the wheels as workflow artifacts. It publishes nothing.
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  extension:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - name: Build the wheels
        run: |
          python -m pip install cibuildwheel==4.4.0
          python -m cibuildwheel --output-dir dist
      - name: Run one wheel outside the checkout
        run: |
          python -m pip install "$(echo dist/*-cp315-*.whl)[mlx]"
          cd "$RUNNER_TEMP"
          mlx-moe bench --cpu --shape granite-1b --ops fused_moe --tokens 1
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  pure-python:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - name: Build the wheel
        run: python -m pip wheel --no-deps --wheel-dir dist .
        env:
          MOE_CUDA_ONLY: "1"
      - name: Run it outside the checkout
        run: |
          python -m pip install "$(echo dist/*.whl)[cuda]"
          cd "$RUNNER_TEMP"
          cuda-moe --version
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-pure-python
          path: dist/*.whl
