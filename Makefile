BIN := .venv/bin
BUILTIN_READY := .venv/.ready
TORCH_READY := .venv/.torch-ready
DEV_READY := .venv/.dev-ready

# The builtin backend compiles llama.cpp, and the torch backend needs only wheels.
COMPILER := $(if $(filter default,$(origin CXX)),c++,$(CXX))
CAN_BUILD := $(or $(wildcard $(BUILTIN_READY)),$(shell command -v $(firstword $(COMPILER))))
CHOSEN := $(or $(BACKEND),$(if $(CAN_BUILD),builtin,torch))
ifeq ($(filter builtin torch,$(CHOSEN)),)
$(error BACKEND should be builtin or torch, not $(BACKEND))
endif
READY := $(if $(filter torch,$(CHOSEN)),$(TORCH_READY),$(BUILTIN_READY))
BACKEND_FLAG := $(if $(BACKEND)$(filter torch,$(CHOSEN)),--backend $(CHOSEN))

# Set-up leaves it to Python to byte-compile a library when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run measure test test-all lint say-backend

setup: say-backend $(READY)

say-backend:
ifeq ($(BACKEND)$(CAN_BUILD),)
	@echo "There is no C++ compiler ($(COMPILER)) to build llama.cpp, so this uses --backend torch." >&2
endif

$(BUILTIN_READY): pyproject.toml $(wildcard scripts/*)
	@BACKEND=builtin bash scripts/setup.sh $(SETUP_FLAGS)
	@touch $@ $(TORCH_READY)

$(TORCH_READY): pyproject.toml $(wildcard scripts/*)
	@BACKEND=torch bash scripts/setup.sh $(SETUP_FLAGS)
	@touch $@

$(DEV_READY): $(BUILTIN_READY)
	@bash scripts/setup.sh --dev
	@touch $@

# Unless ARGS may name another model, the run will need lite's.
run: SETUP_FLAGS := $(if $(filter -m% --model% --config% --set% -h --help,$(ARGS)),,--lite)
run: setup
	$(BIN)/python -m omni_pipeline.duplex --tts-queue 16 $(BACKEND_FLAG) $(ARGS)

measure: setup
	@bash scripts/measure.sh $(CHOSEN) $(ARGS)

test: $(DEV_READY)
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-all: $(DEV_READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
