PYTHON ?= python3
VENV ?= .venv
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
OLDEST := $(shell sed -nE 's/^ *"(gymnasium|stable-baselines3)>=([0-9.]+)".*/\1==\2/p' pyproject.toml)

.PHONY: demo test test-oldest lint

demo: $(VENV)/.installed
	$(BIN)/hardexplore run demo --jobs 2

# Compile first: tests compare processes bit for bit, and one that compiles can round differently.
test: $(VENV)/.installed-dev
	$(BIN)/python -c 'import sb3_ext.agents.bonus_dqn'
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-oldest: $(VENV)/.installed-dev
	rm -rf build/oldest
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target build/oldest $(OLDEST)
	PYTHONPATH="$(CURDIR)/build/oldest" $(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/mkdocs build --config-file .ci/mkdocs.yml

# On Linux, PyPI's torch brings gigabytes of CUDA. Look for the CPU build wherever pip is already set
# to look, then in PyTorch's own index. If neither has it, the last line takes PyPI's.
$(VENV)/.installed: pyproject.toml constraints.txt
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
	$(INSTALL) -e '.[dev]'
	@touch $@
