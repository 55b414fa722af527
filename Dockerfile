# Two images: `docker build --target operator .` and `docker build --target server .`
# BASE_IMAGE is any Debian or Ubuntu image with Python 3.11 or later and its venv module.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/hotseat/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python -m venv /opt/hotseat

# The slow layers copy only these lists, so they outlive edits to the rest of pyproject.toml.
FROM base AS requirements
COPY pyproject.toml /
RUN mkdir /requirements && python -c "import pathlib, tomllib; \
config = tomllib.loads(pathlib.Path('/pyproject.toml').read_text()); \
lists = {'build': config['build-system']['requires'], 'server': config['project']['dependencies'], \
         'operator': config['project']['optional-dependencies']['operator']}; \
[pathlib.Path(f'/requirements/{name}.txt').write_text('\n'.join(lines)) for name, lines in lists.items()]"

FROM base AS build-tools
COPY --from=requirements /requirements/build.txt /requirements/
RUN pip install -r /requirements/build.txt
WORKDIR /src
# The README is only the wheel's description. With an empty one, editing it rebuilds nothing.
RUN touch README.md

FROM build-tools AS operator-wheel
COPY pyproject.toml LICENSE ./
COPY crds crds
COPY operator operator
COPY server/hotseat_router server/hotseat_router
COPY server/hotseat_tracing server/hotseat_tracing
RUN pip wheel . --no-deps --no-build-isolation --wheel-dir /wheel --config-settings wheel.cmake=false \
    --config-settings 'wheel.packages=crds/hotseat_spec;operator/hotseat_operator;server/hotseat_router;server/hotseat_tracing'

# This image also has the router.
FROM base AS operator
COPY constraints.txt /requirements/
COPY --from=requirements /requirements/operator.txt /requirements/
RUN pip install -r /requirements/operator.txt -c /requirements/constraints.txt
COPY --from=operator-wheel /wheel /wheel
# pip byte-compiles what it installs, which a pod with a read-only root could not do later.
RUN pip install --no-deps /wheel/*.whl && rm /opt/hotseat/bin/hotseat
# Kopf looks up the user's name, and the id has none.
ENV USER=hotseat
USER 65532:65532
ENTRYPOINT ["hotseat-operator"]

# Triton compiles a C stub when it first meets a GPU, so the server needs a C compiler and Python's headers.
# On a CPU, torch.compile needs one for C++.
FROM base AS c-compiler
RUN headers=$(python -c "import sysconfig; print(sysconfig.get_path('include'))") \
    && apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev $(test -e "$headers/Python.h" || echo python3-dev) \
    && rm -rf /var/lib/apt/lists/*

FROM c-compiler AS server-dependencies
COPY constraints.txt /requirements/
COPY --from=requirements /requirements/server.txt /requirements/
# PyPI's torch brings gigabytes of CUDA. For an image with none, set this to https://download.pytorch.org/whl/cpu.
ARG TORCH_INDEX_URL=
RUN pip install -r /requirements/server.txt -c /requirements/constraints.txt \
    ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"}

FROM c-compiler AS server-wheel
RUN apt-get update && apt-get install -y --no-install-recommends cmake ninja-build && rm -rf /var/lib/apt/lists/*
COPY --from=requirements /requirements/build.txt /requirements/
RUN pip install -r /requirements/build.txt
WORKDIR /src
COPY pyproject.toml LICENSE ./
COPY crds crds
COPY kernels kernels
COPY engine engine
COPY server/hotseat_server server/hotseat_server
COPY server/hotseat_tracing server/hotseat_tracing
RUN touch README.md && pip wheel . --no-deps --no-build-isolation --wheel-dir /wheel \
    --config-settings 'wheel.packages=crds/hotseat_spec;kernels/hotseat_kernels;engine/hotseat_engine;server/hotseat_server;server/hotseat_tracing'

FROM server-dependencies AS server
COPY --from=server-wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl && rm /opt/hotseat/bin/hotseat-operator /opt/hotseat/bin/hotseat-router
# PyTorch looks up the user's name, and the id has neither that nor a home.
ENV USER=hotseat HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver, without telling the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["hotseat"]
