PYTHON ?= python3
BIN := .venv/bin
# Generated stubs refuse an older runtime, so the generator is the oldest version we support.
GRPCIO_TOOLS := 1.76.0
PROTOC := .cache/grpcio-tools-$(GRPCIO_TOOLS)
# Where .ci/run puts buf.
export PATH := $(PATH):$(CURDIR)/.cache/tools/bin

.PHONY: demo test test-long test-stand-in test-gpu lint format proto

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not long"

test-long: .venv/installed-triton
	$(BIN)/pytest --numprocesses=2 -m long

test-stand-in: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m gpu --stand-in

# It installs nothing, and uses whichever Python is active.
test-gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -m gpu --require-gpu --durations=10

lint: .venv/installed-dev $(PROTOC)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(PROTOC)/bin/python scripts/generate_stubs.py --check

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The baseline moves on only if nothing in it has been broken.
proto: $(PROTOC)/installed
	buf lint
	buf breaking --against proto/baseline.binpb
	buf build --exclude-source-info --output proto/baseline.binpb
	$(PROTOC)/bin/python scripts/generate_stubs.py

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard msa_core/kernels/*.cpp msa_core/kernels/*.h)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# It takes a gigabyte, and is made only for Linux.
.venv/installed-triton: .venv/installed-dev
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet -c constraints.txt 'triton>=3.4'
	touch $@

$(PROTOC)/installed:
	$(PYTHON) -m venv $(PROTOC)
	$(PROTOC)/bin/pip install --quiet grpcio-tools==$(GRPCIO_TOOLS)
	touch $@
