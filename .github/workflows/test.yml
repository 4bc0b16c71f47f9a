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
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  # C++ runs natively. CUDA, XPU and Metal kernels run in emulation.
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.12.1", "2.13.0", "2.14.0", "2.15.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test TORCH=${{ matrix.torch }}

  linux-all:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-all

  # Hosted runners do not always expose a usable GPU. Without one, this job says so and tests only the CPU.
  macos:
    runs-on: macos-15
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.13.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch==${{ matrix.torch }} --editable ".[test]"
      - name: Look for a Metal device
        id: metal
        run: |
          if python -c "import torch; assert torch.ones(2, device='mps').sum().item() == 2"; then
            echo "targets=cpu,mps" >> "$GITHUB_OUTPUT"
          else
            echo "targets=cpu" >> "$GITHUB_OUTPUT"
            message="This runner has no usable Metal device, so no Metal kernel ran."
            echo "::warning title=No Metal::$message"
            echo "$message" >> "$GITHUB_STEP_SUMMARY"
          fi
      - run: python -m inductor_nt check --device cpu
      - if: ${{ !cancelled() && contains(steps.metal.outputs.targets, 'mps') }}
        run: python -m inductor_nt check --device mps
      - if: ${{ !cancelled() && steps.metal.outputs.targets }}
        name: Test on ${{ steps.metal.outputs.targets }}
        run: python -m pytest -n auto --dist worksteal --quick --targets ${{ steps.metal.outputs.targets }}
