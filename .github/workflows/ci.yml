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
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    # Debian 12, because the VM tier boots its Linux 6.1. The lab needs namespaces, and the runner's kernel modules.
    container:
      image: rust:1.95-bookworm
      options: --privileged
      volumes:
        - /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build the last release from the history.
          fetch-depth: 0
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - uses: taiki-e/install-action@nextest
      - run: apt-get -qq update && apt-get -qq install kmod
      - run: .ci/run

  # A job of its own, because the release build would take the other one past its 40 minutes.
  image-size:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    container:
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: taiki-e/install-action@cargo-deny
      - run: apt-get -qq update && apt-get -qq install --no-install-recommends buildah
      - run: deploy/release --check
