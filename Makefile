# Each target sets up what it needs in .venv, or in a .venv-* of its own.
PYTHON ?= python3
BIN := .venv/bin
SPREAD := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-versions test-oldest test-newest test-arm gpu bench plots docs

demo: .venv/demo
	$(BIN)/python -m examples.digits
	$(BIN)/python -m examples.language_model $(if $(TEXT),"$$TEXT")

test: CHOSEN := -m "not exhaustive"
test test-all: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q $(SPREAD) $(CHOSEN)

# In the next targets, TESTS replaces pytest's arguments.
test-versions: test-oldest test-newest

ON_TORCH := $(SPREAD) -m "not exhaustive" tests/torch tests/lm tests/gpu
test-oldest: TESTS ?= $(ON_TORCH) tests/transformers/test_trl.py
test-newest: TESTS ?= $(ON_TORCH) tests/deferred tests/transformers tests/jax
test-oldest test-newest: test-%: .venv-%/installed
	.venv-$*/bin/python -m pip freeze | grep -E '^(jax|torch|transformers|trl)=='
	.venv-$*/bin/python -m pytest -q $(TESTS)

test-arm: TESTS ?= tests/numpy/test_table.py tests/torch/test_table.py tests/jax/test_table.py
test-arm: .venv-arm/python
	PYTHONPATH=src .venv-arm/python -m pytest -q $(TESTS)

# With USE=python3 it runs on that Python as it is, and installs nothing.
gpu: $(if $(USE),,.venv-gpu/installed)
	$(or $(USE),.venv-gpu/bin/python) tools/gpu.py $(if $(RESULTS),--results "$(RESULTS)") \
		$(if $(MINUTES),--minutes $(MINUTES))

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ONLY)

plots: .venv/bench
	$(BIN)/python -m benchmarks.plots

docs: .venv/docs
	$(BIN)/python tools/reference.py
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs \
		--doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

.PRECIOUS: %/bin/pip
%/bin/pip:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet "pip>=25.1"

# A file named after a dependency group marks that it is installed.
.venv/%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable . --group $*
	touch $@

.venv-%/installed: pyproject.toml | .venv-%/bin/pip
	$(@D)/bin/python -m pip install --upgrade --editable . --group $*
	touch $@

# The newest releases change while pyproject.toml does not, so each run upgrades them.
.PHONY: always
.venv-newest/installed: always

.venv-arm/python: pyproject.toml tools/arm.sh | .venv-arm/bin/pip
	tools/arm.sh $(@D)
