# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all bench plots

demo: .venv/demo
	$(BIN)/python -m examples.digits
	$(BIN)/python -m examples.language_model $(if $(TEXT),"$$TEXT")

test: CHOSEN := -m "not exhaustive"
test test-all: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(CHOSEN)

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ONLY)

plots: .venv/bench
	$(BIN)/python -m benchmarks.plots

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"

# A file named after a dependency group marks that it is installed.
.venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable . --group $*
	touch $@
