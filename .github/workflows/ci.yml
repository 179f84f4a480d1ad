name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # With it, .ci/run installs PyTorch without its CUDA libraries, and nvcc for the GPU code.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
