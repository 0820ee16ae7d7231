PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto proto/batchwire_proto/batchwire.proto

.PHONY: demo test lint proto bench bench-all gpu-check fault-check image-check

demo: $(INSTALLED)
	$(BIN)/batchwire demo

# The tests start hundreds of processes, which may be told not to write bytecode.
test: lint
	$(BIN)/python -m compileall -q proto service client
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf build/proto && mkdir -p build/proto
	$(PROTOC) --python_out=build/proto --pyi_out=build/proto
	@for file in build/proto/*/*; do \
		cmp $$file $${file#build/} || { echo "Generated code is stale: run make proto"; exit 1; }; \
	done

proto: $(INSTALLED)
	$(PROTOC) --python_out=proto --pyi_out=proto

bench: $(PEERS)
	$(BIN)/python benchmarks/compare.py

bench-all: bench
	for name in conditions scaling waiting preparing tables features load replicas cold streaming limits release; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

fault-check: $(INSTALLED)
	BATCHWIRE_TEST_FAULTS=100 $(BIN)/pytest tests/integration/test_faults.py

# Installs nothing, so that it runs with the torch that a GPU machine already has.
GPU_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/proto:$(CURDIR)/service:$(CURDIR)/client
gpu-check:
	$(GPU_PYTHON) -m unittest discover --verbose --start-directory tests/gpu
	$(GPU_PYTHON) benchmarks/transfer.py

# Needs root, buildah and debootstrap. SUITE and MIRROR default to the host's.
image-check: $(INSTALLED)
	$(BIN)/python deploy/check_image.py $(if $(SUITE),--suite $(SUITE)) $(if $(MIRROR),--mirror $(MIRROR))

# pip compiles on one core. Some packages ship files that do not compile, and are never imported.
$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

$(PEERS): $(INSTALLED) benchmarks/requirements.txt
	$(BIN)/pip install --quiet --constraint requirements-dev.txt -r benchmarks/requirements.txt
	touch $@
