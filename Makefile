# Every target does its own set-up, in .venv.

MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
LARGE_MODEL := HuggingFaceTB/SmolLM2-1.7B-Instruct
PYTHON ?= python3
# Passed on to the program that the target runs, as in `make run ARGS="--port 9000"`.
ARGS ?=
# How often a benchmark times each thing.
RUNS ?= 5

# Test files run side by side. Many wait as well as compute, so three suit two cores.
WORKERS ?= 3
SIDE_BY_SIDE := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
# Tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
INSTALLED_FROM := pyproject.toml constraints.txt $(NATIVE_SOURCES)

.PHONY: run test test-fast test-programs test-gpu verify lint format references freeze
.PHONY: docs bench bench-all bench-gpu gpu-wheels clean

run: .venv/.paddock ## Serve MODEL
	$(BIN)/paddock run $(MODEL) $(ARGS)

test: .venv/.test ## All but the long checks, and the tests that drive outside programs
	$(BIN)/pytest --without verify --without programs --fork-servers $(SIDE_BY_SIDE) $(ARGS)

test-fast: .venv/.test ## The quick ones among them
	$(BIN)/pytest --without verify --without programs --without slow $(SIDE_BY_SIDE) $(ARGS)

test-programs: .venv/.dev ## The tests that drive PostgreSQL, S3, Ray, a browser, compilers and more
	$(BIN)/pytest -m "programs and not verify" $(SIDE_BY_SIDE) $(ARGS)

# pytest's status 5 says that ARGS left a part with no test.
verify: .venv/.verify ## The long checks: the larger models, overload, sanitizers
	$(BIN)/pytest -m "verify and not alone" $(SIDE_BY_SIDE) $(ARGS); first=$$?; \
	$(BIN)/pytest -m "verify and alone" $(ARGS); \
	case $$first$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix --quiet
	$(BIN)/ruff format
	clang-format -i $(filter %.h %.cpp,$(NATIVE_SOURCES))

references: .venv/.paddock ## Rewrite the pages that are generated from the code
	$(BIN)/python -m tools.references

docs: .venv/.docs ## Build the manual as a site, in build/manual
	$(BIN)/zensical build --clean

freeze: .venv/.test references ## For a release: keep its surface, and a home that it made
	$(BIN)/python -m tests.releases.freeze $(ARGS)

bench: .venv/.paddock ## Paddock against OpenVINO GenAI and llama.cpp, then drafts and a first start
	$(BIN)/python -m benchmarks --runs $(RUNS) --engines paddock paddock-drafts openvino llama.cpp $(ARGS)
	$(BIN)/python -m benchmarks.scenarios --runs $(RUNS) --only lookup draft-model starting

bench-all: .venv/.paddock ## Those, and the other precisions, a larger model and every scenario
	$(BIN)/python -m benchmarks --runs $(RUNS)
	$(BIN)/python -m benchmarks --runs $(RUNS) --model $(LARGE_MODEL) --workloads reply --engines paddock openvino
	$(BIN)/python -m benchmarks.scenarios --runs $(RUNS)

# Of the long checks, these are the ones that only a card can settle.
GPU_CHECKS := not verify or logits_are_those or wide_model or measured_as

# On a GPU machine with no network, GPU_PYTHON names a Python that has PyTorch, Triton, transformers
# and pytest. The rest comes from build/wheels, which `make gpu-wheels` fills on another machine.
ifdef GPU_PYTHON
GPU_SETUP := build/site/.paddock
ON_GPU := PYTHONPATH=src:build/site $(GPU_PYTHON)
GPU_TESTS := --confcutdir tests/gpu $(addprefix tests/gpu/test_,$(addsuffix .py,ops executor draws overlap quantizer)) \
  -k "$(GPU_CHECKS)"
else
GPU_SETUP := .venv/.test
ON_GPU := $(BIN)/python
GPU_TESTS := --gpu tests/gpu tests/backends \
  -k "($(GPU_CHECKS)) and (not backends or transformers) and not test_compile"
endif
GPU_WHEELS := pydantic structlog "scikit-build-core<2" "nanobind<4"
GPU_PYTHON_VERSION ?= 3.12

test-gpu: $(GPU_SETUP) ## The native engine and the transformers backend on an NVIDIA GPU
	$(ON_GPU) -m pytest $(GPU_TESTS) $(ARGS)

bench-gpu: $(GPU_SETUP) ## The native engine on an NVIDIA GPU, with random weights
	$(ON_GPU) -m benchmarks.gpu $(ARGS)

gpu-wheels: | $(BIN)/pip
	$(BIN)/pip download --quiet --dest build/wheels --only-binary :all: \
	  --python-version $(GPU_PYTHON_VERSION) $(GPU_WHEELS)

build/site/.paddock: $(NATIVE_SOURCES)
	$(GPU_PYTHON) -m pip install --quiet --no-index --find-links build/wheels --upgrade \
	  --target build/site $(GPU_WHEELS)
	PYTHONPATH=build/site $(GPU_PYTHON) -m pip install --quiet --no-index --upgrade \
	  --target build/site --no-build-isolation --no-deps .
	cp build/site/paddock/engine/_kernels*.so src/paddock/engine
	@touch $@

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Paddock needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12"; \
	  exit 1; }
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	@$(BIN)/pip install --quiet --disable-pip-version-check "uv>=0.14,<1"

define install
@command -v $(CXX) >/dev/null || { \
  echo "Paddock compiles its kernels, and found no C++ compiler. Install one:"; \
  echo "  Debian, Ubuntu, WSL:  sudo apt install g++ python3-dev"; \
  echo "  Fedora:               sudo dnf install gcc-c++ python3-devel"; \
  echo "  macOS:                xcode-select --install"; \
  exit 1; }
@$(BIN)/python -m tools.install $(1)
endef

# The first import of a library compiles it. Left to the tests, every worker would do so at once.
define compile_libraries
@$(BIN)/python -c "import gc; gc.disable(); import sympy, anthropic, openai, paddock.server.app" & \
  $(BIN)/python -c "import gc; gc.disable(); import peft, sentence_transformers"; wait
endef

# Each of these installs all that the one before it does. The kernels are built once.
.venv/.paddock: $(INSTALLED_FROM) | $(BIN)/uv
	@echo "Building and installing Paddock in .venv"
	$(call install)
	@touch $@

.venv/.test: $(INSTALLED_FROM) | $(BIN)/uv
	@echo "Installing Paddock and what its tests need in .venv"
	$(call install,test)
	$(compile_libraries)
	@touch .venv/.paddock $@

.venv/.dev: $(INSTALLED_FROM) | $(BIN)/uv
	@echo "Installing Paddock and every test and lint tool in .venv"
	$(call install,dev)
	$(compile_libraries)
	@touch .venv/.paddock .venv/.test $@

.venv/.docs: .venv/.paddock
	$(call install,docs)
	@touch $@

.venv/.verify: .venv/.dev
	$(call install,dev verify)
	@touch $@
