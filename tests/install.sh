#!/usr/bin/env bash
# Installs the last commit in three ways, each in a clean environment outside the checkout. Then tests its one wheel
# under each interpreter given as an argument, which must have PyTorch, pytest, hypothesis and our dependencies.
set -euo pipefail
unset PYTHONPATH
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Every build happens in a new folder under $work. Given paths relative to that, ccache compiles each file once.
export TMPDIR=$work
if command -v ccache >/dev/null; then
  cat >cached <<'END'
#!/bin/sh
CCACHE_BASEDIR=$(dirname "$PWD") CCACHE_NOHASHDIR=1 exec ccache "$@"
END
  chmod +x cached
  export CMAKE_CXX_COMPILER_LAUNCHER=$work/cached SKBUILD_BUILD_DIR=build
fi

installs() {
  echo "== $1, without PyTorch"
  "$python" -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile "$2"
  "$1/bin/python" -c 'import importlib.util; assert importlib.util.find_spec("torch") is None'
  "$1/bin/fourstroke" info
  "$1/bin/fourstroke" run
}

"$python" -m venv tools
tools/bin/pip install --quiet --no-compile build auditwheel patchelf
git clone --quiet "$checkout" source
tools/bin/python -m build --sdist --outdir dist source >/dev/null
# The wheel is made as cibuildwheel makes it, but for this system's C library.
tools/bin/pip wheel --quiet --no-deps --wheel-dir unrepaired -Ccmake.define.FOURSTROKE_BUNDLE_OPENMP=ON ./source
PATH=$work/tools/bin:$PATH auditwheel repair --wheel-dir dist unrepaired/*.whl

installs wheel dist/*.whl
installs sdist dist/*.tar.gz
installs git "git+file://$checkout"

tools/bin/pip install --quiet --no-deps --target site dist/*.whl
for interpreter in "$@"; do
  echo "== the wheel, with PyTorch $("$interpreter" -c 'from importlib.metadata import version; print(version("torch"))')"
  PYTHONPATH=$work/site "$interpreter" -m pytest --quiet \
    source/tests/python/test_{runtime,flash_attn*,distributed}.py
done
echo "== all installations work"
