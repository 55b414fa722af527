name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    # Its image has Docker, kind, kubectl and Helm.
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      KUBECONFIG: /tmp/hotseat-kubeconfig
      # Without it, pip installs a torch with gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX_URL }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          # The upgrade test builds the latest release from its commit.
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - name: Make room for the server image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      # The project's own node cannot run beside Docker.
      - name: Start a cluster
        run: kind create cluster --wait 2m
      # As root, since it installs packages and makes network namespaces.
      - name: Run all checks
        run: sudo --preserve-env=KUBECONFIG,PIP_EXTRA_INDEX_URL env "PATH=$RUNNER_TEMP/bin:$PATH" .ci/run
