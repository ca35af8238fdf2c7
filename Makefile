# make demo | setup | test | lint | format | check-wheel | clean and more; docs/development.md explains each.
# They set up .venv on first use. With PYTHON=..., they use that environment unchanged and download nothing.

SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.PHONY: demo setup test test-cpp test-python test-generated tools lint lint-format lint-python lint-tidy format clean
.PHONY: wheel check-wheel check-versions check-nvrtc check-vllm check-sglang check-gpu
.NOTPARALLEL:

# The release whose cuDNN the recorded benchmark figures were taken with.
TORCH ?= torch==2.11.*
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

ifeq ($(origin PYTHON),command line)
  BUILD := build/given-python
  TOOLS :=
  ENVIRONMENT :=
  INSTALL := --upgrade --target $(BUILD)/site .
  export PYTHONPATH := $(CURDIR)/$(BUILD)/site$(if $(PYTHONPATH),:$(PYTHONPATH))
  # That environment may be where cmake and ninja are.
  export PATH := $(if $(findstring /,$(PYTHON)),$(abspath $(dir $(PYTHON))):)$(PATH)
else
  BUILD := build/venv
  TOOLS := .venv/.tools
  ENVIRONMENT := .venv/.ready
  INSTALL := --editable .
  PYTHON := .venv/bin/python
  export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

PIP := $(PYTHON) -m pip --disable-pip-version-check
# The extension and the C++ tests share one CMake build, so that nothing compiles twice.
BUILD_FLAGS := --no-build-isolation --config-settings=build-dir=$(BUILD)/cmake
OFFLINE_BUILD_FLAGS := $(BUILD_FLAGS) --no-deps --no-index --quiet
GTEST := build/googletest
CUDA_WHEELS := $(CURDIR)/build/cuda/nvidia/cu13
TEST_FLAGS := --log-level=WARNING -DONCHIP_TESTS=ON -DGTest_ROOT="$(CURDIR)/$(GTEST)/usr" \
  -DCMAKE_INCLUDE_PATH="$(CUDA_WHEELS)/include"
HAS_GTEST = { [ -d $(GTEST)/usr ] || echo | $(CXX) -E -x c++ -include gmock/gmock.h - &> /dev/null; }
C_FILES = $(shell find include src kernels python tests examples -regextype egrep -regex '.*\.(c|h|cpp|hpp|cu|cuh)')

demo: setup
	$(PYTHON) examples/demo.py

.venv/.tools:
	[ -x $(PYTHON) ] && $(PIP) --version &> /dev/null || python3 -m venv .venv
	$(PIP) install --quiet 'pip>=23.1' scikit-build-core 'nanobind<4' cmake ninja
	touch $@

# uv downloads and unpacks on all cores. It does not read pip's settings, so pip takes over where it fails.
.venv/.ready: pyproject.toml | .venv/.tools
	$(PIP) install --quiet uv
	$(PYTHON) -m uv pip install --python $(PYTHON) -r pyproject.toml --extra plot --extra test --extra lint '$(TORCH)' || \
	  $(PIP) install --no-compile $(BUILD_FLAGS) --editable '.[plot,test,lint]' '$(TORCH)'
	touch $@

setup: $(ENVIRONMENT)
	$(PIP) install $(OFFLINE_BUILD_FLAGS) $(INSTALL)

# Where GoogleTest is not installed, Debian's packages can be unpacked here without root.
# Where the CUDA toolkit is not, wheels have its headers and NVRTC.
tools: $(TOOLS)
ifdef ENVIRONMENT
	-@$(HAS_GTEST) || { mkdir -p $(GTEST) && cd $(GTEST) && apt-get download libgtest-dev libgmock-dev && \
	  for package in *.deb; do dpkg --extract "$$package" .; done; }
	-@[ -f "$${CUDA_HOME:-/usr/local/cuda}/include/cuda.h" ] || [ -d "$(CUDA_WHEELS)" ] || \
	  $(PIP) install --quiet --no-deps --target build/cuda 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-nvrtc==13.0.*'
endif

test: test-cpp test-python

# SKBUILD=OFF brings back the install rules that a wheel leaves out, which the package tests use.
test-cpp: tools setup
	@if $(HAS_GTEST); then \
	  cmake $(BUILD)/cmake $(TEST_FLAGS) -DSKBUILD=OFF; \
	  cmake --build $(BUILD)/cmake; \
	  LD_LIBRARY_PATH="$${LD_LIBRARY_PATH:+$$LD_LIBRARY_PATH:}$(CUDA_WHEELS)/lib" \
	    ctest --test-dir $(BUILD)/cmake --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_FLAGS); \
	else \
	  echo "The C++ tests are left out: they need GoogleTest (Debian: apt-get install libgtest-dev libgmock-dev)." >&2; \
	  [ "$${CI:-}" != true ]; \
	fi

# Idle OpenMP threads would spin on the cores that other tests need.
test-python: setup
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n $(JOBS) -m 'not timing'
	$(PYTHON) -m pytest -q -m timing

# On a GPU, most of its time goes into compiling kernels, so give it JOBS for all cores.
test-generated: setup
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n $(JOBS) tests/python/generated

.PHONY: sweep-transformers
sweep-transformers: setup
	$(PYTHON) tests/python/support/sweep_transformers.py $(TYPES)

.PHONY: sweep-explain
sweep-explain: setup
	$(PYTHON) tools/sweep_explain.py

.PHONY: performance-page
performance-page: setup
	$(PYTHON) tools/performance_page.py

lint: lint-format lint-python lint-tidy

lint-format:
	@echo clang-format; clang-format --dry-run --Werror $(C_FILES)

lint-python: setup
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy python/onchip examples/*.py tools/*.py

# It needs only compile commands, and with a folder of its own it can run beside the other targets.
# Its time goes into system headers, so it reads each target as one unity source. One check cannot see into those.
lint-tidy: tools
	cmake -S . -B $(BUILD)/tidy $(TEST_FLAGS) -DONCHIP_PYTHON=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
	  -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	run-clang-tidy -quiet -p $(BUILD)/tidy -j $(JOBS) '^$(CURDIR)/(src|python|tests)/' '/onchip\w*\.dir/Unity/'
	grep -rlzE '#if.*#if' --include='*.cpp' src python tests | \
	  xargs -r clang-tidy --quiet -p $(BUILD)/tidy --checks='-*,readability-redundant-preprocessor'
	clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude

format: $(ENVIRONMENT)
	@echo clang-format; clang-format -i $(C_FILES)
	$(PYTHON) -m ruff check --fix-only --quiet
	$(PYTHON) -m ruff format

wheel: setup
	rm -rf $(BUILD)/wheel
	$(PIP) wheel $(OFFLINE_BUILD_FLAGS) --wheel-dir $(BUILD)/wheel .

check-wheel: wheel
	.ci/check-wheel $(PYTHON) $(BUILD)/wheel/*.whl

check-versions: wheel
	.ci/check-versions $(PYTHON) $(BUILD)/wheel/*.whl oldest
	.ci/check-versions $(PYTHON) $(BUILD)/wheel/*.whl newest

check-vllm check-sglang: wheel
	.ci/check-engine $(PYTHON) $(BUILD)/wheel/*.whl $(@:check-%=%)

check-gpu: setup
	$(PYTHON) -c 'from onchip._tools.devices import choose_device; choose_device("cuda")'
	OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n $(JOBS) -m 'gpu and not timing'
	$(PYTHON) -m onchip bench mma mma-backward --peers flash

check-nvrtc: test-cpp
	.ci/check-nvrtc $(PYTHON) $(BUILD)/cmake/tests/cpp/onchip_tests

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache
