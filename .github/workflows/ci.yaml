name: CI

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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The Slurm tests need Debian's packages and root. With --init, an engine's ended workers are reaped.
    container:
      image: python:3.12-bookworm
      options: --init --shm-size=2g --volume /usr/local/lib/android:/unused/android --volume /usr/share/dotnet:/unused/dotnet
    steps:
      - name: Make room for four environments with torch
        run: rm -rf /unused/android/* /unused/dotnet/*
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The wheel's test installs from this clone.
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run
