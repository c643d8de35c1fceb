# Wheels, and builds for other systems. docs/packaging.md describes these targets. Each fetches its tools into build/.
TOOLS := $(CURDIR)/build/tools
MAMBA = rm -rf $(@D) && micromamba create --quiet --yes --override-channels -c conda-forge --prefix $(@D)

.PHONY: wheel test-install windows test-windows windows-wheel test-windows-wheel macos lint-workflows

# ---- Linux ----

WHEEL_GCC := 16
WHEEL_GLIBC := 2.28
# The wheel for 3.12 has the stable ABI, and serves every later Python.
WHEEL_PYTHONS ?= 3.11 3.12
GCC := $(TOOLS)/gcc-$(WHEEL_GCC)/bin

wheel: $(addprefix wheel-,$(WHEEL_PYTHONS))

# An old system's libstdc++ is too old for this GCC, so that is linked in. libgcc_s stays shared, since glibc unwinds
# an ending thread with it. The two builds share their kernels through ccache.
wheel-3.%: $(TOOLS)/gcc-$(WHEEL_GCC)/.done $(TOOLS)/python-3.%/.done
	rm -rf build/$@/unrepaired
	export PATH=$(TOOLS)/python-3.$*/bin:$(GCC):$$PATH CXX=x86_64-conda-linux-gnu-g++ CMAKE_CXX_COMPILER_LAUNCHER=ccache \
	  CCACHE_DIR=$${CCACHE_DIR:-$(CURDIR)/build/ccache} CCACHE_BASEDIR=$(CURDIR) FOURSTROKE_CUDA=OFF \
	  LDFLAGS='-static-libstdc++ -Wl,--exclude-libs,libstdc++.a,--gc-sections' && \
	pip wheel --no-deps --no-build-isolation --wheel-dir build/$@/unrepaired -Cbuild-dir=build/$@ \
	  -Ccmake.define.FOURSTROKE_BUNDLE_OPENMP=ON $(ARGS) . && \
	auditwheel repair --plat manylinux_$(subst .,_,$(WHEEL_GLIBC))_x86_64 --only-plat --wheel-dir dist build/$@/unrepaired/*.whl

.PRECIOUS: $(TOOLS)/python-3.%/.done

# Each wheel meets the Python that it was built for, and the stable one also the newest.
TORCH_PYTHONS ?= build/torch-2.4/bin/python build/torch-2.16/bin/python
test-install: wheel $(TOOLS)/python-3.14/.done $(TORCH_PYTHONS)
	PYTHON=$(PYTHON) WHEEL_PYTHONS='$(patsubst %,$(TOOLS)/python-%/bin/python,$(WHEEL_PYTHONS) 3.14)' \
	  tests/install.sh $(abspath $(TORCH_PYTHONS))

build/torch-%/bin/python:
	$(PYTHON) -m venv build/torch-$*
	$@ -m pip install --quiet --no-compile 'torch==$*.*' pytest hypothesis numpy ml_dtypes safetensors rich || \
	  { rm -rf build/torch-$*; exit 1; }

# conda-forge's GCC would write its own folder into every library's search path.
$(TOOLS)/gcc-$(WHEEL_GCC)/.done:
	$(MAMBA) gxx_impl_linux-64=$(WHEEL_GCC) sysroot_linux-64=$(WHEEL_GLIBC) ccache patchelf
	sed -i 's|%{!static:-rpath [^}]*}||' $(@D)/lib/gcc/*/*/specs
	touch $@

$(TOOLS)/python-3.%/.done:
	$(MAMBA) python=3.$* pip
	$(@D)/bin/pip install --quiet $(BUILD_TOOLS) auditwheel
	touch $@

# ---- Windows and macOS, from Linux ----

ZIG_VERSION := 0.17.*
ZIG := $(TOOLS)/zig/ziglang/zig
windows windows-wheel macos: export ZIG_GLOBAL_CACHE_DIR := $(TOOLS)/zig-cache
# Takes the folder and Zig's name for the system.
cross_build = $(CONFIGURE) -B build/$1 --toolchain $(CURDIR)/packaging/zig.cmake -DZIG=$(ZIG) -DZIG_TARGET=$2 \
  $(if $(wildcard $(GOOGLETEST_SOURCE)),-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$(GOOGLETEST_SOURCE))
WINE ?= $(TOOLS)/wine/usr/lib/wine/wine64
# A program that brings Microsoft's C runtime, as Python does, keeps it: Wine's lacks functions that NumPy needs.
IN_WINE := LD_LIBRARY_PATH=$(TOOLS)/wine/usr/lib/x86_64-linux-gnu WINEPREFIX=$(TOOLS)/wine-prefix WINEDEBUG=-all \
  WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b'

# The model of Ascend would slow the tests. The wheel below has it.
windows: $(ZIG) | .venv/.tools
	$(call cross_build,windows,x86_64-windows-gnu) -DFOURSTROKE_ASCEND=OFF -DCMAKE_CROSSCOMPILING_EMULATOR=$(WINE)
	$(BUILD) build/windows

test-windows: windows $(filter $(TOOLS)/%,$(WINE))
	$(IN_WINE) $(CTEST) build/windows

# The compiler is the one that pip takes on Windows itself. The headers and libraries are those of Windows's Python.
WINDOWS_PYTHON := $(TOOLS)/windows-python
WINDOWS_WHEEL_DEFINES := ZIG=$(ZIG) ZIG_TARGET=x86_64-windows-gnu SKBUILD_SOSABI= Python_INCLUDE_DIR=$(WINDOWS_PYTHON)/include \
  Python_LIBRARY=$(WINDOWS_PYTHON)/libs/python312.lib Python_SABI_LIBRARY=$(WINDOWS_PYTHON)/libs/python3.lib
windows-wheel: $(ZIG) $(TOOLS)/python-3.12/.done $(WINDOWS_PYTHON)/.done
	rm -f build/$@/*.whl
	PATH=$(TOOLS)/python-3.12/bin:$$PATH _PYTHON_HOST_PLATFORM=win-amd64 FOURSTROKE_CUDA=OFF \
	  pip wheel --no-deps --no-build-isolation --wheel-dir build/$@ -Cbuild-dir=build/$@ \
	  -Ccmake.toolchain-file=packaging/zig.cmake $(addprefix -Ccmake.define.,$(WINDOWS_WHEEL_DEFINES)) $(ARGS) .

# Python under Wine needs pipes, or a terminal, for its standard streams.
IN_WINDOWS_PYTHON = : | $(IN_WINE) $(WINE) $(WINDOWS_PYTHON)/python.exe $1 2>&1 | cat
test-windows-wheel: SHELL := bash -o pipefail
test-windows-wheel: windows-wheel $(filter $(TOOLS)/%,$(WINE))
	$(IN_WINE) $(WINE) winecfg -v win10
	$(call IN_WINDOWS_PYTHON,-m pip install --no-deps --no-index --force-reinstall build/windows-wheel/*.whl)
	$(call IN_WINDOWS_PYTHON,-m fourstroke run)
	$(call IN_WINDOWS_PYTHON,-m fourstroke selftest)
	$(call IN_WINDOWS_PYTHON,-m pytest --quiet @packaging/wheel-tests.txt)

# Wine 8 lacks CopyFile2, and functions that _wmi and later versions of safetensors call. Python can do without both.
$(WINDOWS_PYTHON)/.done: | .venv/.tools
	$(MAMBA) --platform win-64 python=3.12
	rm $(@D)/DLLs/_wmi.pyd
	echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' > $(@D)/Lib/site-packages/wine.pth
	$(BIN)/pip install --quiet --no-compile --platform win_amd64 --python-version 3.12 --only-binary :all: --upgrade \
	  --target $(@D)/Lib/site-packages pip numpy ml_dtypes safetensors==0.4.3 rich pytest hypothesis colorama
	touch $@

# Compiles and links the C library, the Python module and the tests. Nothing here can run them.
macos: $(ZIG) $(TOOLS)/macos-python/.done $(TOOLS)/python-3.12/.done | .venv/.tools
	$(call cross_build,macos,aarch64-macos.14.0) -DFOURSTROKE_PYTHON=ON -DSKBUILD_SABI_COMPONENT=Development.SABIModule \
	  -DPython_EXECUTABLE=$(TOOLS)/python-3.12/bin/python -DPython_INCLUDE_DIR=$(TOOLS)/macos-python/include/python3.12
	$(BUILD) build/macos

$(TOOLS)/macos-python/.done:
	$(MAMBA) --platform osx-arm64 --no-deps python=3.12
	touch $@

$(ZIG): | .venv/.tools
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(TOOLS)/zig 'ziglang==$(ZIG_VERSION)'

# Debian's packages, unpacked without root. On another system, name your own with WINE=. The last command does what
# their scripts would: it marks zlib as one of Wine's own libraries.
$(TOOLS)/wine/usr/lib/wine/wine64:
	rm -rf $(TOOLS)/wine && mkdir -p $(TOOLS)/wine
	cd $(TOOLS)/wine && apt-get download -qq libwine libz-mingw-w64 libunwind8 wine64 && \
	  for package in lib*.deb wine64*.deb; do dpkg --extract $$package . && rm $$package || exit; done
	cd $(TOOLS)/wine/usr && mv lib/wine/wineserver64 lib/wine/wineserver && \
	  printf 'Wine builtin DLL\0' | dd of=x86_64-w64-mingw32/lib/zlib1.dll bs=1 seek=64 conv=notrunc status=none && \
	  mv x86_64-w64-mingw32/lib/zlib1.dll lib/x86_64-linux-gnu/wine/x86_64-windows/

# ---- The release workflow ----

lint-workflows: $(TOOLS)/actionlint/.done
	PATH=$(<D)/bin:$$PATH actionlint

$(TOOLS)/actionlint/.done:
	$(MAMBA) actionlint shellcheck
	touch $@
