PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
EXTRA ?= dev
OLDEST ?= build/oldest
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c $(CONSTRAINTS)
CPU_TORCH := $(shell grep '^torch==' $(CONSTRAINTS))+cpu

.PHONY: demo test test-oldest lint

demo: $(VENV)/.installed
	$(BIN)/hardexplore run demo --jobs 2

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# The same, in an environment of its own that has every floor of pyproject.toml.
test-oldest: $(OLDEST)/floors.txt
	NUMBA_CACHE_DIR="$(abspath $(OLDEST))/numba" $(MAKE) test VENV=$(OLDEST) CONSTRAINTS=$< EXTRA=test

$(OLDEST)/floors.txt: pyproject.toml
	mkdir -p $(OLDEST)
	sed -n '/^dependencies/,/^test/p' $< | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/' > $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/mkdocs build --config-file .ci/mkdocs.yml

# On Linux, PyPI's torch brings gigabytes of CUDA. Look for the CPU build wherever pip is already set
# to look, then in PyTorch's own index. If neither has it, the last line takes PyPI's.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV); the first time takes a few minutes"
	@[ "$$(uname)" != Linux ] \
		|| $(INSTALL) --no-deps $(CPU_TORCH) 2>/dev/null \
		|| $(INSTALL) --no-deps $(CPU_TORCH) --index-url $(TORCH_CPU_INDEX) --timeout 20 --retries 1 \
		|| echo "No CPU build of torch was found, so the much larger default one is used"
	$(INSTALL) -e .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[$(EXTRA)]'
	@touch $@
