PYTHON ?= python3
BIN := .venv/bin
# Generated stubs refuse an older runtime, so the generator is the oldest version we support.
GRPCIO_TOOLS := 1.76.0
PROTOC := .cache/grpcio-tools-$(GRPCIO_TOOLS)
UV := .cache/uv/bin/uv
LOWEST := .cache/lowest
ASAN := .cache/asan
KERNEL_TESTS := \
	tests/msa_core/test_kernels.py \
	tests/msa_core/test_linear.py \
	tests/msa_core/test_bert.py \
	tests/msa_core/test_attention.py \
	tests/memory_node/test_key_table.py \
	tests/memory_node/test_sign_index.py \
	tests/msa_core/test_transports.py \
	tests/reference/test_transformers.py
ARM_TESTS := \
	tests/msa_core/test_linear.py \
	tests/msa_core/test_attention.py \
	tests/msa_core/test_transports.py \
	tests/memory_node/test_key_table.py \
	tests/memory_node/test_sign_index.py::test_the_kernel_shortlists_what_numpy_does \
	tests/msa_server/test_doctor.py
# A little of each thing that leans on a dependency.
LOWEST_TESTS := \
	tests/reference/test_reference.py::test_transcripts_answers_citations_and_selections_match[embedded-True] \
	tests/reference/test_reference.py::test_logits_at_every_decode_step_match_a_pass_without_cache[embedded-True] \
	tests/reference/test_transformers.py::test_logits_match_at_every_step[qwen3-cpu] \
	tests/msa_core/test_kernels.py \
	tests/msa_core/test_sampler.py \
	tests/msa_core/test_triton_kernels.py::test_each_kernel_compiles_once_for_all_batches_and_fits[90] \
	tests/memory_node/test_gpu_kernels.py::test_they_compile_to_tensor_core_code_once_for_all_sizes[90] \
	tests/msa_server/test_catalog.py::test_a_bank_stored_in_any_format_opens_whole_and_can_be_changed \
	tests/files \
	tests/msa_server/test_openai.py \
	tests/msa_server/test_rest.py \
	tests/msa_server/test_telemetry.py::test_the_metrics_add_up_to_what_requests_were_told
# Where .ci/run puts buf.
export PATH := $(PATH):$(CURDIR)/.cache/tools/bin

.PHONY: demo test test-long test-stand-in test-asan test-arm test-gpu test-lowest lint format proto

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=4 --dist=loadfile -m "not long"

test-long: .venv/installed-triton
	$(BIN)/pytest --numprocesses=2 -m long

test-stand-in: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "gpu and not long" --stand-in

# In a copy, whose kernels are built with AddressSanitizer. Python itself isn't, so its runtime is preloaded.
test-asan: .venv/installed-dev
	rm -rf $(ASAN) && mkdir -p $(ASAN)
	tar --create --exclude='*.so' msa_core msa_server *_node benchmarks tests setup.py pyproject.toml README.md LICENSE | tar --extract -C $(ASAN)
	cd $(ASAN) && CFLAGS=-fsanitize=address CXXFLAGS=-fsanitize=address LDFLAGS=-fsanitize=address \
		$(CURDIR)/$(BIN)/python setup.py --quiet build_ext --inplace
	cd $(ASAN) && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(CURDIR)/$(BIN)/python -m pytest --capture=sys -m "not long and not gpu" -k "not nixl" $(KERNEL_TESTS)

# The NEON kernels against the same oracles. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/installed-dev
	$(BIN)/pytest --numprocesses=2 --emulate-arm -m "not long" -k "emulated" $(ARM_TESTS)

# It installs nothing, and uses whichever Python is active.
test-gpu:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -m gpu --require-gpu --durations=10

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses=2 --dist=loadfile $(LOWEST_TESTS)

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

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install --quiet uv

# The oldest versions that pyproject.toml allows, and current test tools. The kernels are those that .venv built.
$(LOWEST)/installed: pyproject.toml | $(UV) .venv/installed
	$(UV) venv --quiet --clear --python $(PYTHON) $(LOWEST)
	$(UV) pip compile --quiet --python $(LOWEST) --resolution lowest-direct --output-file $(LOWEST)/versions.txt \
		--extra eval --extra ocr --extra parquet --extra postgres --extra quantised --extra redis --extra tracing pyproject.toml
	$(UV) pip install --quiet --python $(LOWEST) --requirement $(LOWEST)/versions.txt \
		httpx hypothesis openai psutil 'pypdf[crypto]' python-docx pytest pytest-asyncio pytest-timeout pytest-xdist
	CC=false CXX=false $(UV) pip install --quiet --python $(LOWEST) --no-deps --editable .
	touch $@
