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

SETUP_INPUTS := pyproject.toml $(wildcard scripts/*.* scripts/installer/*.py scripts/llama/* patches/*/*)

# Set-up replaces what does not suit the host, so nothing is ready until it has finished.
define set_up
@rm -f $(BUILTIN_READY) $(TORCH_READY)
@BACKEND=$(1) bash scripts/setup.sh $(SETUP_FLAGS)
@touch $(TORCH_READY) $(if $(filter builtin,$(1)),$(BUILTIN_READY))
endef

.PHONY: plan setup run measure test test-all test-aarch64 lint say-backend

setup: say-backend
	$(call set_up,$(CHOSEN))

plan: say-backend
	@BACKEND=$(CHOSEN) bash scripts/setup.sh --plan

say-backend:
ifeq ($(BACKEND)$(CAN_BUILD),)
	@echo "There is no C++ compiler ($(COMPILER)) to build llama.cpp, so this uses --backend torch." >&2
endif

$(BUILTIN_READY): $(SETUP_INPUTS)
	$(call set_up,builtin)

$(TORCH_READY): $(SETUP_INPUTS)
	$(call set_up,torch)

$(DEV_READY): $(BUILTIN_READY)
	@bash scripts/setup.sh --dev
	@touch $@

# Unless ARGS may name another model, the run will need lite's.
run: SETUP_FLAGS := $(if $(filter -m% --model% --config% --set% -h --help,$(ARGS)),,--lite)
run: say-backend $(READY)
	$(BIN)/python -m omni_pipeline.duplex --tts-queue 16 $(BACKEND_FLAG) $(ARGS)

measure: say-backend $(READY)
	@bash scripts/measure.sh $(CHOSEN) $(ARGS)

test: $(DEV_READY)
	$(BIN)/python -m pytest -m "not slow" -n 2 --dist loadfile $(ARGS)

test-all: $(DEV_READY)
	$(BIN)/python -m pytest $(ARGS)

test-aarch64: $(DEV_READY)
	$(BIN)/python -m pytest tests/on_aarch64.py $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
