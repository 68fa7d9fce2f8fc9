PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint generated install-check bench

# Train the demo's language model. `make demo FILE=book.txt` uses your own text.
demo: $(VENV)/installed
	$(BIN)/python -m pliant.demo $(if $(FILE),"$(FILE)")

# For everyday use, in under a minute.
QUICK := tests/autograd/test_engine.py tests/capture/test_training.py tests/capture/test_mutation.py \
	tests/compiler tests/graph/test_tracing.py tests/jagged/test_construction.py tests/nn/test_module.py \
	tests/optim/test_optimizers.py tests/production/test_public_api.py tests/rewriting/test_script.py tests/sizes

quick: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(QUICK)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@

$(VENV)/installed-bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@
