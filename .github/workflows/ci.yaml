# Tests every change, and publishes a release for a tag. docs/development/releasing.md lists the settings that it needs.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-full, test-upgrade]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v4
      with:
        fetch-depth: 0  # for the previous release's source
    # The rig takes its programs from conda-forge where it can.
    - uses: mamba-org/setup-micromamba@v2
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
    - run: sudo apt-get update && sudo apt-get install --yes busybox-static tmux
    # Real kubelets need root.
    - run: sudo --preserve-env env "PATH=$PATH" make ${{ matrix.target }}

  check-tag:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    steps:
    - uses: actions/checkout@v4
    - run: make release-tag TAG="$GITHUB_REF_NAME"

  image:
    needs: [test, check-tag]
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
    - uses: actions/checkout@v4
    - run: docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
      env:
        USERNAME: ${{ vars.REGISTRY_USERNAME }}
        PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
    - run: make release-image

  archive:
    needs: [test, check-tag]
    strategy:
      matrix:
        # The oldest runners, since a program needs the glibc that it was built with or a later one.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
    - uses: actions/checkout@v4
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
    - run: make release-archive
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.runner }}
        path: target/dist/*

  publish:
    needs: [image, archive]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
    - uses: actions/checkout@v4
    - uses: actions/download-artifact@v4
      with:
        path: target/dist
        merge-multiple: true
    - uses: mamba-org/setup-micromamba@v2
    - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
    - run: make release-files DOWNLOADS="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
    - run: docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
      env:
        USERNAME: ${{ vars.REGISTRY_USERNAME }}
        PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
    - run: make release-push
    - run: make release-publish
      env:
        GH_TOKEN: ${{ github.token }}
