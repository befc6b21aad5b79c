PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Explain in two sentences why the sky is blue.

ifeq ($(origin CXX),default)
CXX := c++
endif
export CXX

# pip does not byte-compile, which takes a minute for torch. Python caches what it imports instead.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
NATIVE := $(shell find $(wildcard */csrc) metal -type f)
INSTALL := $(BIN)/pip install --quiet --no-compile --config-settings=build-dir=build/cmake

# Expands to nothing, or stops with one line before anything is written.
CHECK_TOOLS = $(call stop_on,$(shell sh scripts/check_build_tools.sh '$(1)' '$(CXX)'))
stop_on = $(if $(1),$(error $(1)))

.PHONY: demo test lint cross-link metal-cost

demo: $(VENV)/mlx.installed
	@$(BIN)/mlx-moe generate --model '$(MODEL)' --bits 4 --prompt "$$PROMPT"
export PROMPT

test: $(VENV)/dev.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(TESTS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	git ls-files '*.cpp' '*.h' '*.cuh' '*.metal' | xargs $(BIN)/clang-format --dry-run --Werror

cross-link: $(VENV)/dev.installed
	PATH="$(abspath $(BIN)):$$PATH" python scripts/cross_link.py

metal-cost: $(VENV)/dev.installed
	PYTHONPATH=tests $(BIN)/python -m support.metal_cost $(if $(RECORD),--record)

$(BIN)/pip:
	$(call CHECK_TOOLS,$(PYTHON))$(PYTHON) -m venv $(VENV)

# The demo needs only this machine's instruction set. The tests run all of them.
$(VENV)/mlx.installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(call CHECK_TOOLS,$(BIN)/python)$(INSTALL) -Ccmake.define.MOE_HOST_ISA_ONLY=ON -e '.[mlx]'
	touch $@

$(VENV)/dev.installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(call CHECK_TOOLS,$(BIN)/python)$(INSTALL) -Ccmake.define.MOE_HOST_ISA_ONLY=OFF -e '.[mlx,cuda,test,dev]'
	touch $@ $(VENV)/mlx.installed
