#!/bin/bash
# Builds, runs the baseline check and the attention kernel, and prints a report that can be pasted as it is.
cd "$(dirname "$0")" || exit 2
mkdir -p build || exit 2
failed=0

# Runs a step of the build, and shows its first errors if it fails.
build() {
  local name=$1
  shift
  "$@" > "build/$name.log" 2>&1 && return
  echo "build:     $name FAILED; build/$name.log has it all"
  grep -i -m 8 -A 2 error "build/$name.log" || tail -n 8 "build/$name.log"
  return 1
}

# A kernel that deadlocks would hold the device for many minutes.
run() {
  timeout 300 "$@"
  local status=$?
  [ $status -le 2 ] || echo "error:     $1 ended with status $status (124: after five minutes)"
  return $status
}

{
  echo '```'
  echo "project:   $(sed -n 's/.*"exported_by": "\(.*\)".*/\1/p' export.json)"
  echo "host:      $(uname -sm)"
  echo "CANN:      $(realpath "${ASCEND_HOME_PATH:-}" 2> /dev/null || echo "ASCEND_HOME_PATH is not set")"
  echo "compiler:  $(bisheng --version 2>&1 | head -n 1)"
  if build configure cmake -S . -B build; then
    build baseline cmake --build build --target baseline && run build/baseline || failed=1
    build attention cmake --build build --target attention && run build/attention data "$@" || failed=1
  else
    failed=1
  fi
  echo '```'
  exit $failed
} 2>&1 | tee build/report.md
exit "${PIPESTATUS[0]}"
