PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs site wheel lowest bench

demo: .venv/installed
	$(BIN)/surefoot demo

# One worker for each core. Each keeps torch to one thread, or the workers would compete for the cores.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes docs/api.md from the docstrings.
docs: .venv/installed
	$(BIN)/python scripts/write_api_reference.py

# Builds the manual as a site in build/site, and fails on a broken link.
site: .venv/installed-docs
	$(BIN)/zensical build --clean --strict

# Builds the wheel, and runs the demo from it outside the checkout.
wheel: .venv/installed
	$(BIN)/python scripts/check_wheel.py

# Runs the demo and an export on the lowest declared versions, in a scratch environment that reuses this one's torch.
lowest: .venv/installed
	$(BIN)/python scripts/check_lowest_versions.py

bench: .venv/installed-dev .venv/installed-bench
	$(BIN)/python -m compileall -q src  # as pip has done for the peers
	$(BIN)/python benchmarks/all.py $(BENCH)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@
