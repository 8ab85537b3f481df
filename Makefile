PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard src/shardwise/kernels/csrc/*.[ch])
# torch 2.13 and 2.11 pin these. The tests use the first, and tests/support/triton_kernels.py names it too.
TRITON_VERSIONS := 3.7.1 3.6.0
TRITON := $(if $(filter Linux,$(shell uname -s)),$(VENV)/triton/$(firstword $(TRITON_VERSIONS)))

# Tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test pytest test-slow test-oldest planted-faults check-kernels check-triton check-gguf sweep soak lint demo bench bench-large gpu-check

test: $(VENV)/.dev $(TRITON)
	$(MAKE) --jobs 2 --keep-going lint pytest

pytest: $(VENV)/.dev $(TRITON)
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-slow:
	$(MAKE) pytest ARGS="-m slow $(ARGS)"

test-oldest:
	$(MAKE) $(VENV)-oldest/.dev VENV=$(VENV)-oldest
	$(VENV)-oldest/bin/pip install --quiet "transformers==5.17.*"
	$(MAKE) pytest VENV=$(VENV)-oldest

planted-faults: $(VENV)/.dev
	$(BIN)/python -m tests.planted_faults

check-kernels: $(VENV)/.dev
	$(BIN)/python -m tests.kernels.builds $(ARGS)

check-triton: $(VENV)/.dev $(TRITON_VERSIONS:%=$(VENV)/triton/%)
	set -e; for version in $(TRITON_VERSIONS); do \
		export TRITON_FOLDER="$(abspath $(VENV))/triton/$$version"; \
		$(BIN)/pytest -n 2 -m "not gpu" tests/kernels/gpu; \
		$(BIN)/python -m tests.kernels.gpu.compiling; \
	done

check-gguf: $(VENV)/.dev
	command -v cmake || $(BIN)/pip install --quiet cmake
	PATH="$(abspath $(BIN)):$$PATH" python -m tests.support.llama_cpp -m slow tests/formats/gguf/test_export_in_llama_cpp.py $(ARGS)

sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.serve.soak $(ARGS)

gpu-check: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.base
	PATH="$(abspath $(BIN)):$$PATH" bash examples/demo.sh

bench: $(VENV)/.dev
	$(BIN)/pip install --quiet -c constraints.txt -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(DATA) $(ARGS)

bench-large: $(VENV)/.dev
	$(BIN)/python -m benchmarks.large $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[gguf,serve]"
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@

# Each version has a folder of its own, which appears only when it is whole.
$(VENV)/triton/%: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@.partial triton==$*
	mv $@.partial $@
