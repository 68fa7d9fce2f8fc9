PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NEWEST := .venv-newest
ARM := .venv-arm
# What the tests that do without PyTorch need.
TEST_TOOLS := einops hypothesis mpmath pytest pytest-xdist

.PHONY: demo quick test test-newest test-arm fuzz fuzz-state fuzz-jagged fuzz-files architectures lint generated install-check bench gpu-check

# Train the demo's language model. `make demo FILE=book.txt` uses your own text.
demo: $(VENV)/installed
	$(BIN)/python -m pliant.demo $(if $(FILE),"$(FILE)")

# For everyday use, in under a minute.
QUICK := tests/autograd/test_engine.py tests/capture/test_training.py tests/capture/test_mutation.py \
	tests/compiler tests/graph/test_tracing.py tests/jagged/test_construction.py tests/nn/test_module.py \
	tests/optim/test_optimizers.py tests/production/test_public_api.py tests/control_flow/test_script.py tests/sizes

quick: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(QUICK)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

# Capture reads bytecode, which changes with each Python. This takes the newest from conda-forge, through micromamba,
# unless you name your own: `make test-newest NEWEST_PYTHON=python3.14`.
NEWEST_PYTHON ?= $(NEWEST)/conda/bin/python

test-newest: $(NEWEST)/installed
	$(NEWEST)/venv/bin/python -m pytest -q -n auto --dist worksteal tests/capture tests/control_flow \
		--ignore tests/control_flow/test_programs.py tests/production/test_public_api.py

# Run the generated code on AArch64, under Debian's qemu-user. `ARM_TESTS=...` chooses among the tests that need no PyTorch.
ARM_TESTS ?= tests/backend tests/compiler tests/jit/test_format.py

test-arm: $(ARM)/installed
	PYTHONPATH="$(CURDIR)/src" $(ARM)/python -m pytest -q -n auto --dist worksteal $(ARM_TESTS)

# Long sweeps, of which `make test` runs a slice. `FIRST=` and `COUNT=` choose the seeds.
fuzz: $(VENV)/installed-test
	$(BIN)/python tests/fuzz/random_programs.py $(or $(FIRST),0) $(or $(COUNT),1000)
	PYTHONPATH=tests $(BIN)/python -m fuzz.gradient_programs $(or $(FIRST),0) $(or $(COUNT),1000)
	PYTHONPATH=tests $(BIN)/python -m fuzz.shape_programs $(or $(FIRST),0) $(or $(COUNT),1000)
	PYTHONPATH=tests $(BIN)/python -m fuzz.transform_programs $(or $(FIRST),0) $(or $(COUNT),1000)
	EVERY_CHAIN=1 $(BIN)/python -m pytest -q tests/compiler/test_chains.py

fuzz-state: $(VENV)/installed-test
	PYTHONPATH=tests $(BIN)/python -m capture.state_programs $(or $(FIRST),0) $(or $(COUNT),1000)

fuzz-jagged: $(VENV)/installed-test
	$(BIN)/python tests/fuzz/jagged_programs.py $(or $(FIRST),1000) $(or $(COUNT),7000)

fuzz-files: $(VENV)/installed-test
	$(BIN)/python tests/checkpoint_samples.py $(or $(FIRST),0) $(or $(COUNT),5000)

# Every language model of transformers, shrunk, with and without padding. `ONLY=` is a pattern for their names.
architectures: $(VENV)/installed-test
	$(BIN)/python tools/architectures.py $(ONLY)
	$(BIN)/python tools/write_coverage.py

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Write the stubs for editors, docs/api.md, docs/coverage.md and the pinned list of public names. `BREAK=1` accepts a removal.
generated: $(VENV)/installed-test
	$(BIN)/python tools/write_stubs.py $(if $(BREAK),--allow-breaks)
	$(BIN)/python tools/write_coverage.py

# Install the wheel, with the newest and the oldest dependencies, and the last commit. Run each with no C compiler.
install-check:
	$(PYTHON) tools/check_install.py wheel $(if $(wildcard .git),git)

# Time Pliant beside its peers. `make bench ONLY="masked optics"` takes only those measures.
bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/table.py $(ONLY)

# On a real GPU: the tests, the demo and the benchmarks, in ten minutes. It installs nothing, so it needs no network.
gpu-check:
	$(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON)) tools/gpu_check.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# An oracle that is built for Linux on x86-64 alone. The tests that use it are skipped elsewhere.
FBGEMM := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),fbgemm-gpu-cpu==1.8.0)

$(VENV)/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	$(if $(FBGEMM),$(BIN)/python -m pip install --quiet --no-deps $(FBGEMM))
	touch $@

$(VENV)/installed-bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

$(NEWEST)/conda/bin/python:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or name an interpreter with NEWEST_PYTHON="; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(NEWEST)/conda" --override-channels --channel conda-forge python=3.14

# The name of the interpreter is kept, so that naming another makes the environment again.
$(NEWEST)/interpreter: FORCE
	@mkdir -p $(NEWEST); echo "$(NEWEST_PYTHON)" | cmp -s - $@ || echo "$(NEWEST_PYTHON)" >$@

$(NEWEST)/installed: pyproject.toml $(NEWEST)/interpreter | $(filter $(NEWEST)/%,$(NEWEST_PYTHON))
	$(NEWEST_PYTHON) -m venv --clear $(NEWEST)/venv
	$(NEWEST)/venv/bin/python -m pip install --quiet --editable . $(TEST_TOOLS) ruff
	touch $@

$(ARM)/installed: pyproject.toml tools/make_arm_python.sh | $(BIN)/python
	rm -rf $(ARM)
	tools/make_arm_python.sh $(ARM) $(BIN)/python . $(TEST_TOOLS)
	touch $@

FORCE:
