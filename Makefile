PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

# Train the demo's language model. `make demo FILE=book.txt` uses your own text.
demo: $(VENV)/installed
	$(BIN)/python -m pliant.demo $(if $(FILE),"$(FILE)")

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
