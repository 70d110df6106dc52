PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
SOURCES := $(sort $(dir $(wildcard conformance/*.py conformance/*/*.py adapters/*.py adapters/*/*.py adapters/*/*/*.py reference/*.py reports/*.py reports/*/*.py)))

.PHONY: demo test test-whole test-libraries test-oldest survey lint schema benchmark benchmark-latency sweep-gate scoreboard sweep-correct sweep-verdicts sweep-presets sweep-pretrained sweep-exports sweep-kernels sweep-ports released-fault gpu-check

demo: .venv/linked
	$(BIN)/decodercheck demo
	$(BIN)/decodercheck check hf:distilbert/distilgpt2

test: .venv/linked
	$(BIN)/pytest -n 2

test-whole: .venv/linked
	$(BIN)/pytest -n 2 --whole-budget

test-libraries: .venv/linked .venv/libraries
	PYTHONPATH=.venv/libraries $(BIN)/pytest --whole-budget tests/libraries/checks.py

# Apart, or transformers would import torchao in every other test.
.venv/libraries: tests/libraries/requirements.txt | .venv/installed
	rm -rf $@
	$(PIP) --no-deps --target $@ --requirement $<

# This torch is a download of several gigabytes.
OLDEST_PYTHON ?= python3.10
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -n 2 --whole-budget

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[hf,onnx]' build jsonschema playwright pytest-xdist
	touch $@

survey: .venv/linked
	$(BIN)/python -m benchmarks.survey

lint: .venv/linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p decodercheck
	$(BIN)/lint-imports

schema: .venv/linked
	$(BIN)/python -m decodercheck.reports.schema docs/report.schema.json

benchmark: .venv/linked
	$(BIN)/python -m benchmarks.speed .venv/peers

benchmark-latency: .venv/linked
	$(BIN)/python -m benchmarks.latency.known
	$(BIN)/python -m benchmarks.latency.peer .venv/peers

sweep-gate: .venv/linked
	$(BIN)/python -m benchmarks.latency.gate

scoreboard: .venv/linked .venv/pytest-torch
	PYTHONPATH=.venv/pytest-torch $(BIN)/python -m benchmarks.scoreboard

# Apart, or its plugin would load in our own tests.
.venv/pytest-torch: | .venv/installed
	$(PIP) --no-deps --target $@ pytest-torch==1.1.1

sweep-correct: .venv/linked
	$(BIN)/python -m benchmarks.scoreboard.correct

sweep-verdicts: .venv/linked
	$(BIN)/python -m benchmarks.verdicts

sweep-presets: .venv/linked
	$(BIN)/python benchmarks/presets.py

sweep-pretrained: .venv/linked
	$(BIN)/python benchmarks/pretrained.py

sweep-exports: .venv/linked
	$(BIN)/python benchmarks/exports.py .venv/peers

sweep-ports: .venv/linked .venv/libraries
	PYTHONPATH=tests:.venv/libraries $(BIN)/python benchmarks/real_ports.py

sweep-kernels: .venv/linked
	$(BIN)/python benchmarks/torch_kernels.py

# onnxruntime-gpu cannot share an environment with onnxruntime. To use one of your own, set GPU_PYTHON.
GPU_PYTHON ?= .venv-gpu/bin/python
gpu-check: $(filter .venv-gpu/%,$(GPU_PYTHON))
	$(GPU_PYTHON) benchmarks/gpu.py

.venv-gpu/bin/python:
	$(PYTHON) -m venv .venv-gpu
	$@ -m pip install --quiet --editable '.[gpu,hf]' accelerate || { rm -r .venv-gpu; false; }

# The first check must fail, with exit code 1, and the second must pass.
released-fault: .venv/linked
	$(PIP) --upgrade --target .venv/transformers-5.17 transformers==5.17.0
	PYTHONPATH=.venv/transformers-5.17 $(BIN)/decodercheck check examples/doge.py:build --law causal; test $$? -eq 1
	$(BIN)/decodercheck check examples/doge.py:build

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --constraint constraints.txt torch
	$(PIP) --constraint constraints.txt --editable '.[dev]'
	touch $@

# mypy and the import check need the four folders as one tree. It is made of links, so a new file needs a new one.
.venv/linked: .venv/installed $(SOURCES)
	$(PIP) --no-deps --editable . --config-settings editable_mode=strict
	$(BIN)/python -m compileall -q build/__editable__*
	touch $@
