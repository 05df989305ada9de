name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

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
          python-version: "3.11"
      - run: .ci/run

  cpu-benchmark:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e ".[benchmark]"
      - run: python -m benchmarks --compare docs/benchmarks.json --tolerance 0.35
      - if: always()
        run: cat build/benchmark/results.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: cpu-benchmark
          path: build/benchmark

  # Runs once the repository variable GPU_RUNNER holds the label of a runner with an NVIDIA GPU.
  gpu:
    if: github.event_name != 'pull_request' && vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e ".[test]"
      # The default deadline is for 16 cores.
      - run: python -m tests.gpu --minutes 45
      - if: always()
        run: sed 's/^/    /' build/gpu/table.txt >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu
          path: build/gpu
