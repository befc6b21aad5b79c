name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: macos-15 # arm64
    timeout-minutes: 60
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - name: Build and install the wheel
        run: |
          python -m pip wheel --no-deps --wheel-dir dist .
          python -m pip install "$(echo dist/*.whl)[mlx,cuda,test,dev]"
      - name: Require Metal, so that its tests cannot skip
        run: python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - name: Test the wheel, away from the sources
        working-directory: tests
        # The runner has too little memory for the model and for the tests past 4 GB.
        run: python -m pytest -m "not model" -k "not past_32_bit and not 4_gb"
      - name: Benchmark, and fail if a kernel is wrong or falls back
        if: ${{ !cancelled() }}
        run: |
          mlx-moe bench --shape granite-1b | tee -a "$GITHUB_STEP_SUMMARY"
          names=$(python -P -c "from moe_core.formats import FORMATS_BY_NAME as names; print(*names)")
          read -ra formats <<<"$names"
          mlx-moe bench --shape granite-1b --ops fused_moe --tokens 1 4 512 \
            --formats "${formats[@]}" | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash # With pipefail.
      - uses: actions/upload-artifact@v6
        with:
          name: wheel
          path: dist/*.whl
