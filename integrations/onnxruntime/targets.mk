# The plug-in for ONNX Runtime. README.md beside this file and docs/development.md describe the targets.
include integrations/library.mk

ORT_SOURCE := integrations/onnxruntime
ORT_BUILD := build/onnxruntime
# A release, installation or source tree of ONNX Runtime 1.24 or later. Only its headers are read.
ONNXRUNTIME_ROOT ?= $(CURDIR)/$(ORT_BUILD)/headers
ORT_MODELS := $(addprefix $(ORT_BUILD)/models/,smollm2-fp32/model.onnx smollm2-int4/model.onnx minilm/model.onnx)
ORT_PYTHON := PYTHONPATH=$(ORT_BUILD)/packages $(BIN)/python

.PHONY: onnxruntime configure-onnxruntime test-onnxruntime lint-onnxruntime onnxruntime-models \
        test-onnxruntime-models bench-onnxruntime

onnxruntime: configure-onnxruntime
	$(BUILD) $(ORT_BUILD)

configure-onnxruntime: $(FOURSTROKE_PREFIX)/.installed | $(ONNXRUNTIME_ROOT)
	$(BIN)/cmake -G Ninja --log-level=WARNING -S $(ORT_SOURCE) -B $(ORT_BUILD) \
	  -DCMAKE_PREFIX_PATH=$(FOURSTROKE_PREFIX) -DONNXRUNTIME_ROOT=$(abspath $(ONNXRUNTIME_ROOT))

$(CURDIR)/$(ORT_BUILD)/headers:
	@command -v micromamba > /dev/null || \
	  { echo "Install micromamba, or set ONNXRUNTIME_ROOT to a release of ONNX Runtime 1.24 or later."; exit 1; }
	micromamba create --quiet --yes --no-deps --prefix $@ -c conda-forge 'onnxruntime-cpp=1.24.2=*_cpu' || \
	  { rm -rf $@; exit 1; }

test-onnxruntime: onnxruntime .venv/.package-dev
	$(BIN)/pytest $(ORT_SOURCE)/tests --ignore $(ORT_SOURCE)/tests/test_models.py

lint-onnxruntime: configure-onnxruntime
	clang-format --dry-run --Werror $(wildcard $(ORT_SOURCE)/src/*.h $(ORT_SOURCE)/src/*.cpp)
	run-clang-tidy -quiet -extra-arg=-Wno-error -header-filter=/$(ORT_SOURCE)/ -p $(ORT_BUILD)

# The exporter of language models. PyTorch, transformers and the runtime itself come from .venv.
$(ORT_BUILD)/packages/.installed: | .venv/.tools
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) onnxruntime-genai==0.18.0 onnx-ir==1.2.0
	touch $@

onnxruntime-models: $(ORT_MODELS)

$(ORT_BUILD)/models/%/model.onnx: $(ORT_BUILD)/packages/.installed | .venv/.package-dev
	$(ORT_PYTHON) $(ORT_SOURCE)/export_model.py $* $(@D) || { rm -rf $(@D); exit 1; }

test-onnxruntime-models: onnxruntime $(ORT_MODELS)
	$(ORT_PYTHON) -m pytest $(ORT_SOURCE)/tests/test_models.py

bench-onnxruntime: onnxruntime $(ORT_MODELS)
	$(BIN)/python bench/onnxruntime_models.py $(ARGS)
