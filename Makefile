# Each target sets up what it needs in .venv, which takes Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
VENV := .venv
INSTALLED := $(VENV)/installed
CLIENTS := $(VENV)/clients
QUANTIZERS := $(VENV)/quantizers
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: run test slow clients quantizers e2e bench gpu-check lint generate install

# Serve examples/chat.yaml on this machine. ARGS adds flags, as in `make run ARGS='--port 8080'`.
run: $(INSTALLED)
	exec $(VENV)/bin/hotseat serve -f examples/chat.yaml $(ARGS)

test: $(INSTALLED)
	$(VENV)/bin/pytest -m 'not slow' --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(ARGS)

# Interpret the Triton kernels, compile them for four kinds of GPU, and serve one model from two network namespaces.
slow: $(INSTALLED)
	$(VENV)/bin/pytest -m slow --timeout=1500 $(ARGS)

# Test with other people's clients, a fuzzer and a soak.
clients: $(INSTALLED) $(CLIENTS)/installed $(CLIENTS)/node/installed
	$(VENV)/bin/pytest tests/clients --numprocesses=2 --dist=loadgroup $(ARGS)

# Have llmcompressor and ModelOpt quantize SmolLM2, and compare with what they read back. QUANTIZERS_LAYERS=30 takes all.
quantizers: $(INSTALLED) $(QUANTIZERS)/installed
	$(VENV)/bin/pytest tests/quantizers --numprocesses=2 --dist=loadgroup $(ARGS)

# Build the images, install the chart and test on a real cluster. tools/e2e says which one.
e2e: $(INSTALLED)
	tools/e2e $(ARGS)

# Measure against llama.cpp and draw the chart. LLAMA_SERVER is the path of a native build of llama-server.
# With BASELINE, the path of another checkout's .venv/bin/python, it measures against that Hotseat and draws nothing.
bench: $(VENV)/bench-installed
	$(VENV)/bin/python -m benchmarks.compare \
	  $(if $(BASELINE),--baseline $(BASELINE) $(ARGS),$(LLAMA_SERVER) $(or $(ARGS),--chart docs/speed.svg))

# Test and measure the GPU path. It installs nothing, and uses .venv if there is one. TINY=1 runs on a CPU too.
gpu-check:
	PYTHONPATH=crds:engine:kernels:$$PYTHONPATH $(PYTHON) -u -m benchmarks.gpu $(if $(TINY),--tiny) $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Rewrite what is made from the settings. `make test` fails if either file is out of date.
generate: $(INSTALLED)
	$(VENV)/bin/python -m hotseat_spec.crd > crds/modelservers.yaml
	$(VENV)/bin/python tools/reference.py > docs/reference.md

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard kernels/csrc/*)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/bench-installed: $(INSTALLED)
	$(VENV)/bin/pip install --constraint constraints.txt gguf matplotlib
	touch $@

# Apart, so that what these tools require cannot change the versions that we test and ship. Few of their modules are
# imported, so none is compiled ahead.
$(CLIENTS)/installed: tests/clients/requirements.txt constraints.txt
	test -x $(CLIENTS)/bin/pip || $(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --no-compile --constraint constraints.txt --requirement $<
	touch $@

# The clients that come from npm, which take Node.js 18 or later.
$(CLIENTS)/node/installed: tests/clients/package.json tests/clients/package-lock.json
	mkdir -p $(@D) && cp $^ $(@D)
	cd $(@D) && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier
	touch $@

# These need other versions than constraints.txt has. Few of their modules are imported, so none is compiled ahead.
$(QUANTIZERS)/installed: tests/quantizers/requirements.txt
	test -x $(QUANTIZERS)/bin/pip || $(PYTHON) -m venv $(QUANTIZERS)
	$(QUANTIZERS)/bin/pip install --no-compile --requirement $<
	touch $@
