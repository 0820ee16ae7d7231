PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PEERS := .venv/peers
OLDER_TRANSFORMERS := $(patsubst tests/integration/%.txt,.venv/%/installed,$(wildcard tests/integration/older_transformers/*.txt))

# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest proto bench bench-all gpu-check fault-check image-check

demo: $(INSTALLED)
	$(BIN)/batchwire demo

# mypy would leave a core idle.
test: $(INSTALLED)
	$(MAKE) --jobs 2 lint pytest

# Workers beyond the cores fill the time that the others spend waiting for servers. Files start in
# the order of tests/conftest.py.
pytest: export OMP_WAIT_POLICY := PASSIVE
pytest: export OPENBLAS_NUM_THREADS := 1
pytest: $(OLDER_TRANSFORMERS)
pytest: $(INSTALLED)
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python proto/generate.py --check

proto: $(INSTALLED)
	$(BIN)/python proto/generate.py

bench: $(PEERS)
	$(BIN)/python benchmarks compare
	$(BIN)/python benchmarks video

bench-all: $(PEERS)
	$(BIN)/python benchmarks all

fault-check: $(INSTALLED)
	BATCHWIRE_TEST_FAULTS=100 $(BIN)/pytest tests/integration/test_faults.py

# Installs nothing, so that it runs with the torch that a GPU machine already has. The job, whose
# flags are GPU_JOB, runs even if a test fails or hangs. It fails if there is no GPU.
GPU_PYTHON ?= $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
gpu-check: export PYTHONPATH := $(CURDIR)/proto:$(CURDIR)/service:$(CURDIR)/client$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	timeout --foreground 180 $(GPU_PYTHON) -m unittest discover --verbose --start-directory tests/gpu; \
	tests=$$?; $(GPU_PYTHON) benchmarks gpu $(GPU_JOB) && exit $$tests

# Needs root, buildah and debootstrap. SUITE and MIRROR default to the host's.
image-check: $(INSTALLED)
	$(BIN)/python deploy/check_image.py $(if $(SUITE),--suite $(SUITE)) $(if $(MIRROR),--mirror $(MIRROR))

# Most of these packages' modules are never imported, so none is compiled in advance. Two pips
# share the work, and the next rule resolves the whole list and fetches whatever they missed.
$(BIN)/pip:
	$(PYTHON) -m venv .venv
	-grep -v '^#' requirements-dev.txt | xargs -d '\n' -n 32 -P 2 \
		$(BIN)/pip install --quiet --no-compile --no-deps

$(INSTALLED): pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/older_transformers/%/installed: tests/integration/older_transformers/%.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) -r $<
	touch $@

$(PEERS): $(INSTALLED) benchmarks/requirements.txt benchmarks/requirements-no-deps.txt
	$(BIN)/pip install --quiet --constraint requirements-dev.txt -r benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@
