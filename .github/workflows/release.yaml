# docs/releasing.md lists the variables and secrets that this needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash

env:
  REGISTRY: ${{ vars.REGISTRY }}
  REPOSITORY: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH }}

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Refuse a tag that differs from the versions
        id: version
        run: |
          version=$(python3 tools/release_version.py "$GITHUB_REF_NAME")
          echo "version=$version" >>"$GITHUB_OUTPUT"
      # With an empty one, Docker and twine would publish to their own defaults.
      - name: Require the settings
        env:
          REGISTRY_PATH: ${{ vars.REGISTRY_PATH }}
          PACKAGE_UPLOAD_URL: ${{ vars.PACKAGE_UPLOAD_URL }}
          TORCH_CPU_INDEX_URL: ${{ vars.TORCH_CPU_INDEX_URL }}
          REGISTRY_USERNAME: ${{ secrets.REGISTRY_USERNAME != '' || '' }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD != '' || '' }}
          PACKAGE_TOKEN: ${{ secrets.PACKAGE_TOKEN != '' || '' }}
        run: |
          for name in REGISTRY REGISTRY_{PATH,USERNAME,PASSWORD} PACKAGE_{UPLOAD_URL,TOKEN} TORCH_CPU_INDEX_URL; do
            [[ -n ${!name} ]] || { echo "::error::$name is not set. See docs/releasing.md."; exit 1; }
          done

  test:
    needs: version
    uses: ./.github/workflows/test.yaml

  wheels:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # The extension does not use Python's stable ABI, so each version gets a wheel. Torch has none for musl.
      - uses: pypa/cibuildwheel@v4.3.5
        env:
          CIBW_BUILD: cp311-manylinux_* cp312-manylinux_* cp313-manylinux_* cp314-manylinux_*
          CIBW_ARCHS: native
          CIBW_ENVIRONMENT: PIP_EXTRA_INDEX_URL=${{ vars.TORCH_CPU_INDEX_URL }}
          CIBW_TEST_REQUIRES: pytest pytest-timeout
          CIBW_TEST_SOURCES: tests pyproject.toml
          CIBW_TEST_COMMAND: hotseat --version && pytest tests/kernels/test_cpu.py
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  images:
    needs: [version, test, wheels]
    strategy:
      matrix:
        include:
          - {target: operator, suffix: ""}
          - {target: server, suffix: ""}
          - {target: server, suffix: -cpu}
    runs-on: ubuntu-24.04
    env:
      IMAGE: hotseat-${{ matrix.target }}:${{ needs.version.outputs.version }}${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Make room for CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Build
        env:
          TARGET: ${{ matrix.target }}
          TORCH_INDEX_URL: ${{ matrix.suffix == '-cpu' && vars.TORCH_CPU_INDEX_URL || '' }}
        run: |
          docker build --target "$TARGET" --tag "$REPOSITORY/$IMAGE" --build-arg "TORCH_INDEX_URL=$TORCH_INDEX_URL" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
          docker run --rm "$REPOSITORY/$IMAGE" --help
      - name: Require the right build of torch
        if: matrix.target == 'server'
        env:
          HAS_CUDA: ${{ matrix.suffix == '-cpu' && 'False' || 'True' }}
        run: |
          docker run --rm --entrypoint python "$REPOSITORY/$IMAGE" \
            -c "import torch; assert bool(torch.version.cuda) is $HAS_CUDA, torch.__version__"
      - name: Push
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "$REGISTRY" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker push "$REPOSITORY/$IMAGE"

  chart:
    needs: [version, images]
    runs-on: ubuntu-24.04
    env:
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Package it with the published images as its defaults
        run: |
          sed -i "s|repository: localhost/hotseat-|repository: $REPOSITORY/hotseat-|; /^# No images are published/d" \
            charts/hotseat/values.yaml
          helm package charts/hotseat
          helm template hotseat "hotseat-$VERSION.tgz" --kube-version 1.34.0 >rendered.yaml
          grep -F "$REPOSITORY/hotseat-operator:$VERSION" rendered.yaml
          grep -F "$REPOSITORY/hotseat-server:$VERSION" rendered.yaml
      - name: Push
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "$REGISTRY" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm push "hotseat-$VERSION.tgz" "oci://$REPOSITORY/charts"

  # Last, since an index never takes the same version twice.
  package:
    needs: chart
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Add the source distribution
        run: |
          pipx run build --sdist
          pipx run twine check --strict dist/*
      - name: Upload
        env:
          TWINE_REPOSITORY_URL: ${{ vars.PACKAGE_UPLOAD_URL }}
          TWINE_USERNAME: ${{ vars.PACKAGE_USERNAME || '__token__' }}
          TWINE_PASSWORD: ${{ secrets.PACKAGE_TOKEN }}
        run: pipx run twine upload --non-interactive dist/*
