# `make demo` and `make test` need only a C++20 compiler and Python. docs/development.md describes the rest.
PYTHON ?= python3
EXTRAS ?= test
AARCH64_SYSROOT ?= /usr/aarch64-linux-gnu
# Chooses the fuzzer's inputs and the Ascend shard. It follows the commit, so that each commit tries others.
CHECK_SEED ?= $(shell echo $$((0x0$$(git rev-parse HEAD 2>/dev/null | cut -c1-7) + 1)))
# The model of the AI core is very slow under the sanitizers, which therefore run one in this many of its tests.
ASCEND_SHARDS ?= 7
CLANG ?= clang++
# libFuzzer's flags. Add a folder to keep a corpus in it.
FUZZ ?= -seed=$(CHECK_SEED) -runs=3000
GOOGLETEST_SOURCE ?= /usr/src/googletest
# Only `make test-cuda` waits for nvcc, unless this is AUTO or ON. Without one on PATH, NVIDIA's comes from PyPI.
export FOURSTROKE_CUDA ?= OFF
NVCC ?= $(or $(shell command -v nvcc),$(CURDIR)/build/nvcc/nvidia/cu13/bin/nvcc)
CUTLASS ?= $(CURDIR)/build/cutlass/cutlass_library/source/include
ACL_INCLUDE := build/torch-npu/torch_npu/include

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# pip compiles no bytecode here. Unless the first import keeps its own, every process compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
# In the source folders it would count as a change, and have the package installed again.
export PYTHONPYCACHEPREFIX := $(CURDIR)/build/bytecode
# ONNX Runtime, a rival in the benchmark, would otherwise try to report on its use.
export ORT_DISABLE_TELEMETRY := 1

BUILD_TOOLS := 'scikit-build-core>=1.0' 'nanobind>=3.0' 'apache-tvm-ffi>=0.1.5' cmake ninja
# pip builds here and the C++ tests join it, so the library is compiled once.
RELEASE := build/release
INSTALL := $(BIN)/pip install --no-build-isolation --no-compile -Cbuild-dir=$(RELEASE)
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake include src python -name __pycache__ -prune -o -print)
CPP_FILES = $(shell find include src python tests bench examples integrations -name '*.c' -o -name '*.cpp' -o -name '*.cu' \
  -o -name '*.asc' -o -name '*.h')
CONFIGURE := $(BIN)/cmake -G Ninja --log-level=WARNING -DFOURSTROKE_TESTS=ON
BUILD := $(BIN)/cmake --build
CTEST := $(BIN)/ctest --verbose --no-tests=error --test-dir
WITH_CUDA := -DFOURSTROKE_CUDA=ON -DFOURSTROKE_NVCC=$(NVCC)
WITH_ACL := -std=c++17 -isystem $(ACL_INCLUDE) -Isrc -DFOURSTROKE_ASCEND_ARCH=2201
ACL_HOST_CODE := src/ascend/driver/driver.cpp build/exported/main.cpp
# Takes the flags for both languages.
clang_build = $(CONFIGURE) -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_C_COMPILER=$(subst clang++,clang,$(CLANG)) \
  -DCMAKE_CXX_FLAGS='$(CXXFLAGS) -g1 $1' -DCMAKE_C_FLAGS='$(CFLAGS) -g1 $1'
# The counters guide the fuzzer, which shares this build.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -fsanitize-coverage=inline-8bit-counters,pc-table
export LSAN_OPTIONS := suppressions=$(CURDIR)/tests/lsan.supp
# Slow ways of running take this percentage of the random problems, unless the caller names another.
seeds = FOURSTROKE_TEST_SEEDS=$${FOURSTROKE_TEST_SEEDS:-$1}
ONE_SHARD = GTEST_TOTAL_SHARDS=$(ASCEND_SHARDS) GTEST_SHARD_INDEX=$$(($(CHECK_SEED) % $(ASCEND_SHARDS)))
SAY_SEED = @echo 'To repeat this run: make $@ CHECK_SEED=$(CHECK_SEED)'
# An emulated CPU would only make these slow. QEMU also cannot start a thread in the pool's forked child.
ON_ANY_CPU := Balance.Holds*:Growth.*:Layers.*:OwnPool.*:Planner.*:TenTimes*:*/reference
# With few seeds, these call each kernel of a path a few times.
EACH_KERNEL := Dispatch.*:*.MatchTheReference*:Backward.MatchesTheReference:Merge.*:Quantize.*:OutFormat.*:Mla.*
NEON_TESTS := -L $(AARCH64_SYSROOT) build/aarch64/tests/cpp/fourstroke_tests --gtest_brief=1

.PHONY: demo test test-cpp test-python tools cpp-tests microbench bench-boundary lint lint-cpp lint-python sanitize \
        soak sanitize-threads fuzz configure-sanitize emulate emulate-neon emulate-old-x86 test-cuda nvcc clean \
        model-sweep test-acl

demo: .venv/.package
	$(BIN)/fourstroke run

test: test-cpp test-python
	@$(BIN)/python tests/skipped.py build/pytest.xml

test-cpp: cpp-tests
	$(CTEST) $(RELEASE)

test-python: .venv/.package-$(EXTRAS)
	$(BIN)/pytest --junit-xml=build/pytest.xml

# The emulator's tests are part of test-cpp. This adds what needs nvcc.
test-cuda: cpp-tests nvcc $(CUTLASS)
	$(CONFIGURE) -B $(RELEASE) $(WITH_CUDA) -DFOURSTROKE_CUTLASS=$(CUTLASS)
	$(BUILD) $(RELEASE)
	GTEST_FILTER='CudaBackend.*:CudaRuntime.*' $(CTEST) $(RELEASE) -R 'cuda$$|cuda_runtime|installed_package'
	$(CTEST) $(RELEASE) -R cute

# The tests run the Ascend host code against our stand-in for ACL. This holds it against the vendor's own headers.
test-acl: .venv/.package $(ACL_INCLUDE)
	rm -rf build/exported
	$(BIN)/fourstroke export --target ascend-910b4 --seq-len 64 --heads 2 -o build/exported
	$(CXX) $(WITH_ACL) -Wall -Wextra -Werror -fsyntax-only $(ACL_HOST_CODE) build/exported/src/plan/ascend/layout.cpp
	clang-tidy -quiet $(ACL_HOST_CODE) -- $(WITH_ACL)

$(ACL_INCLUDE): | .venv/.tools
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version 3.11 --platform manylinux_2_28_x86_64 \
	  --dest build/torch-npu 'torch-npu==2.14.0'
	unzip -q -o build/torch-npu/*.whl 'torch_npu/include/acl/*' -d build/torch-npu

nvcc: $(NVCC)

$(CURDIR)/build/cutlass/%: | .venv/.tools
	$(BIN)/pip install --quiet --no-compile --no-deps --target build/cutlass 'nvidia-cutlass==4.2.*'

$(CURDIR)/build/nvcc/%: | .venv/.tools
	$(BIN)/pip install --quiet --no-compile --target build/nvcc 'cuda-toolkit[nvcc,cudart,cccl]==13.0.*'

tools: .venv/.tools

.venv/.tools: Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=23.1' $(BUILD_TOOLS)
	touch $@

.venv/.package: .venv/.tools $(SOURCES)
	$(INSTALL) .
	touch $@

.venv/.package-%: .venv/.tools $(SOURCES)
	$(INSTALL) '.[$*]'
	touch $@ .venv/.package

cpp-tests: .venv/.package-$(EXTRAS)
	$(CONFIGURE) -B $(RELEASE)
	$(BUILD) $(RELEASE)

microbench: .venv/.package
	$(BIN)/cmake -B $(RELEASE) -DFOURSTROKE_BENCHMARKS=ON
	$(BUILD) $(RELEASE) --target fourstroke_microkernels
	$(RELEASE)/bench/fourstroke_microkernels $(ARGS)

bench-boundary: .venv/.package
	$(BIN)/cmake -B $(RELEASE) -DFOURSTROKE_BENCHMARKS=ON
	$(BUILD) $(RELEASE) --target fourstroke_boundary
	$(BIN)/python bench/boundary.py $(RELEASE)/bench/libfourstroke_boundary.so $(ARGS)

soak: .venv/.package
	$(BIN)/cmake -B $(RELEASE) -DFOURSTROKE_BENCHMARKS=ON
	$(BUILD) $(RELEASE) --target fourstroke_soak
	$(RELEASE)/bench/fourstroke_soak $(ARGS)

model-sweep: .venv/.package-dev
	PYTHONPATH=tests/python $(BIN)/python -m model_sweep $(ARGS)

lint: lint-python lint-cpp lint-llama lint-onnxruntime

lint-python: .venv/.package-dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# Clang does not know every flag meant for GCC. Its own warnings are errors in the sanitized build.
lint-cpp: tools nvcc
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(CONFIGURE) -B build/lint -DFOURSTROKE_PYTHON=ON -DFOURSTROKE_BENCHMARKS=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON $(WITH_CUDA)
	run-clang-tidy -quiet -extra-arg=-Wno-error -p build/lint '^(?!.*/(site-packages|_deps)/)'

configure-sanitize: tools
	$(call clang_build,$(SANITIZERS)) -B build/sanitize -DCMAKE_BUILD_TYPE=Sanitize

sanitize: configure-sanitize
	$(BUILD) build/sanitize
	$(SAY_SEED)
	GTEST_FILTER='-*ascend*' $(call seeds,10) $(CTEST) build/sanitize -E 'installed_package|ascend'
	GTEST_FILTER='*ascend*' $(ONE_SHARD) $(call seeds,10) $(CTEST) build/sanitize -R '^cpp$$'
	$(ONE_SHARD) $(CTEST) build/sanitize -R ascend

fuzz: configure-sanitize
	$(BUILD) build/sanitize --target fourstroke_fuzzer
	$(SAY_SEED)
	build/sanitize/tests/fuzz/fourstroke_fuzzer -max_len=256 -len_control=0 -entropic=0 -timeout=120 -verbosity=0 \
	  -print_final_stats=1 -artifact_prefix=build/ $(FUZZ)

# Also the smallest build: it has our own pool in OpenMP's place, and no Ascend.
sanitize-threads: tools
	$(call clang_build,-fsanitize=thread) -B build/threads -DCMAKE_BUILD_TYPE=None \
	  -DFOURSTROKE_OPENMP=OFF -DFOURSTROKE_ASCEND=OFF
	$(BUILD) build/threads --target fourstroke_thread_tests fourstroke_quota_test fourstroke_c
	TSAN_OPTIONS='ignore_noninstrumented_modules=1 halt_on_error=1 die_after_fork=0' \
	  build/threads/tests/cpp/fourstroke_thread_tests
	$(CTEST) build/threads -R 'quota|installed_package'

emulate: emulate-neon emulate-old-x86

# QEMU's default CPU has byte dot products and BF16, and Cortex-A57 has neither.
emulate-neon: tools
	$(CONFIGURE) -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$(GOOGLETEST_SOURCE) \
	  -DFOURSTROKE_ASCEND=OFF -DFOURSTROKE_UNOPTIMIZED=fourstroke_portable
	$(BUILD) build/aarch64 --target fourstroke_tests
	$(CTEST) build/aarch64 -R spills
	FOURSTROKE_ISA=neon $(call seeds,20) qemu-aarch64 $(NEON_TESTS) --gtest_filter='-$(ON_ANY_CPU)'
	FOURSTROKE_ISA=neon_bf16 $(call seeds,20) qemu-aarch64 $(NEON_TESTS) --gtest_filter='*float16*'
	qemu-aarch64 $(NEON_TESTS) --gtest_filter='Dispatch.*'
	FOURSTROKE_ISA=neon $(call seeds,20) qemu-aarch64 -cpu cortex-a57 $(NEON_TESTS) --gtest_filter='*Integer*'

# Nehalem has no AVX: any instruction that leaks out of a faster path stops the run.
emulate-old-x86: cpp-tests
	$(call seeds,2) \
	  qemu-x86_64 -cpu Nehalem $(RELEASE)/tests/cpp/fourstroke_tests --gtest_brief=1 --gtest_filter='$(EACH_KERNEL)'

include integrations/ggml/targets.mk integrations/onnxruntime/targets.mk packaging/targets.mk

clean:
	rm -rf build .venv
