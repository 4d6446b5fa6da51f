# demo and test each set up the environment that they need, in $(VENV), from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := 2.13.0
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Python compiles what the tests import, and must keep it: that is far less than all that pip would compile.
unexport PYTHONDONTWRITEBYTECODE
WORKERS ?= 2

.PHONY: demo test check check-types check-tests constraints

demo: $(VENV)/installed-demo
	$(BIN)/autosolve plan llama3-8b --cluster 64xH100 --mesh 8x8 --batch 16 --seq 8192 --precision bf16
	@echo
	$(BIN)/autosolve verify tiny-llama --mesh 2x2 --seq 64 --pin '*.up.weight=S1,S0' --pin '*.down.weight=S0,S1'

test: $(VENV)/installed-test
	@$(MAKE) --no-print-directory check

# The checks alone, in an environment that is already there.
check:
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	@$(MAKE) --no-print-directory --jobs 2 --keep-going check-types check-tests

check-types:
	$(BIN)/mypy

# Each worker takes a stretch of neighbouring tests, which share their imports, and has ranks of its own.
check-tests:
	$(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal --max-worker-restart 0

# Needs uv. Keeps the versions that still fit; add UPGRADE=--upgrade for the newest.
constraints:
	echo 'torch==$(TORCH)' | uv pip compile pyproject.toml --extra dev --constraint - --universal $(UPGRADE) \
		--python-version 3.10 --no-python-downloads --no-annotate --custom-compile-command 'make constraints' \
		--quiet --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) .
	@touch $@

$(VENV)/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) '.[dev]' --no-compile
	@touch $@ $(VENV)/installed-demo
