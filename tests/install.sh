#!/usr/bin/env bash
# Installs the wheels in dist/, and the last commit as an sdist and from git, each in a clean environment outside the
# checkout. WHEEL_PYTHONS names the interpreters that get a wheel. Each argument is one more, which must have PyTorch,
# pytest, hypothesis and our dependencies.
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

# The wheel that the interpreter $1 takes.
wheel_for() {
  local tag version
  tag=$("$1" -c 'import sys; print("cp311" if sys.version_info < (3, 12) else "abi3")')
  version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$checkout/pyproject.toml")
  ls "$checkout"/dist/fourstroke-"$version"-*-"$tag"-manylinux*.whl
}

# Installs $2 with the interpreter $1, and runs the command. Any further arguments change their environment.
installs() {
  rm -rf fresh
  "$1" -m venv fresh
  local TIMEFORMAT="== installing and running took %0R s"
  time {
    env "${@:3}" fresh/bin/pip install --quiet --no-cache-dir --disable-pip-version-check "$2"
    env "${@:3}" fresh/bin/fourstroke run
  }
  fresh/bin/python -c 'import importlib.util; assert importlib.util.find_spec("torch") is None'
  fresh/bin/fourstroke info
}

git clone --quiet "$checkout" source

for interpreter in $WHEEL_PYTHONS; do
  echo "== the wheel, on $("$interpreter" --version), with no compiler on PATH"
  installs "$interpreter" "$(wheel_for "$interpreter")" PATH="$work/fresh/bin"
  fresh/bin/pip install --quiet --no-compile --disable-pip-version-check pytest
  fresh/bin/pytest --quiet source/tests/python/test_{package,c_library}.py
  echo "== fourstroke check, from that wheel"
  fresh/bin/fourstroke check source/examples/check/square.asc -D MENDED
  (fresh/bin/fourstroke check source/examples/check/square.asc || test $? = 1) | grep "^race in UB"
done

for interpreter in "$@"; do
  echo "== the wheel, with PyTorch $("$interpreter" -c 'from importlib.metadata import version; print(version("torch"))')"
  rm -rf site
  "$python" -m zipfile --extract "$(wheel_for "$interpreter")" site
  PYTHONPATH=$work/site "$interpreter" -m pytest --quiet \
    source/tests/python/test_{runtime,process,flash_attn*,distributed}.py
done

"$python" -m venv tools
tools/bin/pip install --quiet --no-compile --disable-pip-version-check build
tools/bin/python -m build --sdist --outdir dist source >/dev/null
echo "== the sdist"
installs "$python" dist/*.tar.gz
echo "== the git URL"
installs "$python" "git+file://$checkout"
echo "== all installations work"
