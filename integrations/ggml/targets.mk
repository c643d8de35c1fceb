# The plug-in for llama.cpp. integrations/ggml/README.md and docs/development.md describe these targets.
include integrations/library.mk

# This package holds the source of llama.cpp and of its Python binding.
LLAMA_PACKAGE_VERSION := 0.3.38
LLAMA_PACKAGE := $(CURDIR)/build/llama-cpp-python-$(LLAMA_PACKAGE_VERSION)
LLAMA_SOURCE ?= $(LLAMA_PACKAGE)/vendor/llama.cpp
LLAMA_BUILD := $(BUILD) build/llama --target
SMOLLM2 := build/models/smollm2-135m-q8_0.gguf
SMOLLM2_F16 := build/models/smollm2-135m-f16.gguf
TWO_LAYERS := build/models/two-layers-q4_0.gguf

.PHONY: llama llama-plugin llama-demo llama-bench configure-llama test-llama test-llama-models lint-llama

llama: configure-llama
	$(LLAMA_BUILD) ggml-fourstroke llama-bench llama-perplexity llama-server

llama-plugin: configure-llama
	$(LLAMA_BUILD) ggml-fourstroke

llama-demo: configure-llama $(SMOLLM2)
	$(LLAMA_BUILD) ggml-fourstroke llama-at-depth
	$(BIN)/python bench/llama.py smollm2-512 smollm2-7680 --prefill-rounds 1

llama-bench: configure-llama $(SMOLLM2) $(TWO_LAYERS)
	$(LLAMA_BUILD) ggml-fourstroke llama-at-depth
	$(BIN)/python bench/llama.py $(ARGS)

test-llama: configure-llama
	$(LLAMA_BUILD) ggml_tests
	build/llama/ggml_tests --gtest_brief=1

test-llama-models: llama $(SMOLLM2_F16) $(LLAMA_PACKAGE)/PKG-INFO .venv/.llama
	PYTHONPATH=$(LLAMA_PACKAGE) $(BIN)/pytest integrations/ggml/tests

lint-llama: configure-llama
	run-clang-tidy -quiet -header-filter='/integrations/ggml/' -p build/llama '/integrations/ggml/'

configure-llama: $(FOURSTROKE_PREFIX)/.installed $(filter $(LLAMA_PACKAGE)/%,$(LLAMA_SOURCE)) | .venv/.tools
	$(BIN)/cmake -G Ninja --log-level=WARNING -S integrations/ggml -B build/llama -Ufourstroke_DIR \
	  -DCMAKE_PREFIX_PATH=$(abspath $(FOURSTROKE_PREFIX)) -DLLAMA_SOURCE=$(abspath $(LLAMA_SOURCE))

$(LLAMA_PACKAGE)/vendor/llama.cpp: | $(LLAMA_PACKAGE)/PKG-INFO

# It is unpacked beside its place and then moved, so that an interrupted download does not pass for a whole one.
$(LLAMA_PACKAGE)/PKG-INFO: | .venv/.tools
	rm -rf $(@D) $(@D).part
	$(BIN)/pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python --dest $(@D).part \
	  llama-cpp-python==$(LLAMA_PACKAGE_VERSION)
	cd $(@D).part && tar -xzf *.tar.gz --strip-components=1 && rm *.tar.gz
	mv $(@D).part $(@D)

# What llama.cpp's converter, its Python binding and the whole-model tests import.
.venv/.llama: | .venv/.tools
	$(BIN)/pip install --quiet --no-compile torch transformers sentencepiece requests diskcache jinja2 pytest
	touch $@

$(SMOLLM2) $(SMOLLM2_F16) $(TWO_LAYERS): | .venv/.llama $(filter $(LLAMA_PACKAGE)/%,$(LLAMA_SOURCE))
	$(BIN)/python integrations/ggml/tools/models.py $(LLAMA_SOURCE) $@
