#!/usr/bin/env bash
# Everything that needs a GPU, on a bare machine without a network, within ten minutes. See docs/cuda.md.
#
#   bench/gpu.sh [--rehearse] [--steps NAME,...] [FOLDER]
#
# The steps are selftest, check, conformance, pytest, benchmark, profile, memcheck, synccheck and racecheck. Each runs
# once for each backend: `benchmark` chooses both, and `benchmark-hopper` or `benchmark-cuda` one. The build always
# comes first. FOLDER receives summary.txt and logs.tar.gz, whatever happens.
#
# --rehearse takes the steps that need no GPU, on the emulator and the CPU, and without limits on their time.
set -uo pipefail
shopt -s extglob

all_steps=(selftest check conformance pytest benchmark profile memcheck synccheck racecheck)
usage() { echo "$1" >&2 && sed -n '4,8s/^# \?//p' "$0" >&2 && exit 2; }

rehearse= chosen= folder=
while (($# > 0)); do
  case $1 in
    --rehearse) rehearse=$1 ;;
    --steps) chosen=${2:-} && [[ $chosen ]] && shift || usage "--steps needs a list of names." ;;
    -*) usage "There is no option $1." ;;
    *) folder=$(realpath -m "$1") ;;
  esac
  shift
done
for name in ${chosen//,/ }; do
  [[ " build ${all_steps[*]} " == *" ${name%-@(cuda|hopper)} "* ]] || usage "There is no step $name."
done

cd "$(dirname "$0")/.." || exit 2
budget=${BUDGET:-570}
[[ $budget =~ ^[0-9]+$ ]] || { echo "BUDGET is $budget; expected a number of seconds." >&2 && exit 2; }
python=$(command -v "${PYTHON:-python3}") || { echo "There is no ${PYTHON:-python3}; set PYTHON." >&2 && exit 2; }
build=$(realpath -m "${BUILD:-build/gpu}")
folder=${folder:-$build}
logs=$build/logs
rm -rf "$logs" && mkdir -p "$logs" "$folder" && : >"$logs/steps.txt" || exit 2

# Steps, and the summary.

record() { printf '%-20s %s\n' "$1" "$2" | tee -a "$logs/steps.txt"; }

# run NAME SECONDS COMMAND...: the limit shrinks to what is left of the budget. Returns 124 if the command outlasts it.
run() {
  local name=$1 limit=$2 start=$SECONDS status=0
  shift 2
  if ((limit > budget - SECONDS)); then limit=$((budget - SECONDS)); fi
  if [[ $rehearse ]]; then
    limit=0
  elif ((limit < 5)); then
    record "$name" "OUT OF TIME: not started" && return 1
  fi
  # In the background, since bash handles no signal while a command runs in the foreground.
  timeout --kill-after=3 "$limit" "$@" >"$logs/$name.log" 2>&1 </dev/null &
  running=$name
  wait $! || status=$?
  running=
  case $status in
    0) record "$name" "ok after $((SECONDS - start)) s" && return 0 ;;
    124 | 137) record "$name" "TIMED OUT or killed after $((SECONDS - start)) s" && status=124 ;;
    *) record "$name" "FAILED with status $status after $((SECONDS - start)) s" ;;
  esac
  tail -n 15 "$logs/$name.log" | cut -c1-200
  return "$status"
}

finish() {
  trap '' INT TERM
  if [[ ${running:-} ]]; then record "$running" INTERRUPTED; fi
  kill $(jobs -p) 2>/dev/null
  local verdict="All steps that ran have passed." status=0
  if [[ ${interrupted:-} ]] || grep -qE 'FAILED|TIMED OUT|OUT OF TIME' "$logs/steps.txt"; then
    verdict="Not all steps have passed." status=1
  fi
  {
    grep -hs '^sm_' "$logs/machine.log"
    # A spill is no reason to lose the run, but it does bear on the figures.
    grep -lsE '[1-9][0-9]* bytes (stack frame|spill)|C75[0-9][0-9]' "$build"/src/cuda/*.o.log |
      sed 's|.*/|WARNING: ptxas reports spills or serialized products in |'
    grep -hsE '^(\||cuda|$)' "$logs"/benchmark-*.log
    echo && cat "$logs/steps.txt"
    echo "$verdict It took $SECONDS s. The logs are in $folder/logs.tar.gz."
  } >"$logs/summary.txt"
  cp "$build"/src/cuda/*.o.log "$logs" 2>/dev/null
  tar -czf "$folder/logs.tar.gz" -C "$build" logs && cp "$logs/summary.txt" "$folder" || status=1
  echo && cat "$logs/summary.txt"
  exit "$status"
}
trap finish EXIT
trap 'interrupted=yes; exit' INT TERM

# The build.

# The first import of PyTorch from a cold disk can take a minute, so it runs beside the build.
timeout 200 "$python" -c '
import torch
torch.zeros(1, device="cuda")
print("sm_%d%d" % torch.cuda.get_device_capability(), torch.cuda.get_device_name(), "under PyTorch", torch.__version__)
' >"$logs/machine.log" 2>&1 </dev/null &
warm_up=$!
{ timeout 10 nvidia-smi; nvcc --version; nproc; } >"$logs/tools.log" 2>&1

has_googletest() {
  [[ -f $googletest/CMakeLists.txt ]] && return
  mkdir -p "$build/probe" && printf '%s\n' 'cmake_minimum_required(VERSION 3.22)' 'project(probe CXX)' \
    'find_package(GTest CONFIG REQUIRED)' >"$build/probe/CMakeLists.txt"
  cmake -G Ninja -S "$build/probe" -B "$build/probe" >"$logs/googletest.log" 2>&1
}
folder_of() { "$python" -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])" 2>/dev/null; }

googletest=${GOOGLETEST_SOURCE:-/usr/src/googletest}
options=(-DFOURSTROKE_CUDA=ON -DFOURSTROKE_ALLOW_SPILLS=ON -DFOURSTROKE_ASCEND=OFF -DFOURSTROKE_PYTHON=ON
  -DPython_EXECUTABLE="$python" -DFETCHCONTENT_FULLY_DISCONNECTED=ON -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST="$googletest")
if has_googletest; then
  options+=(-DFOURSTROKE_TESTS=ON) targets=(_core cuda_tests) no_tests="cuda_tests was not built"
else
  options+=(-DFOURSTROKE_TESTS=OFF) targets=(_core) no_tests="there is no GoogleTest; GOOGLETEST_SOURCE can name its sources"
fi
# The module needs DLPack's header. Where its makers' package is missing, PyTorch has a copy.
if ! folder_of tvm_ffi >/dev/null; then
  mkdir -p "$build/dlpack/dlpack" && cp -p "$(folder_of torch)/include/ATen/dlpack.h" "$build/dlpack/dlpack"
  options+=(-DFOURSTROKE_DLPACK_INCLUDE="$build/dlpack")
fi

# If one of the two fails to build, the other is still of use. An older one must not pass for it.
tests=$build/tests/cuda/cuda_tests
rm -rf "$build/package" "$build"/python/_core*.so "$tests"
run configure 40 cmake -B "$build" -G Ninja "${options[@]}" || exit
run build 260 cmake --build "$build" --target "${targets[@]}" -- -k 0
mkdir "$build/package" && cp -r python/fourstroke "$build/package" && rm -f "$build"/package/fourstroke/_core*.so
cp "$build"/python/_core*.so "$build/package/fourstroke" 2>/dev/null && no_module= || no_module="the Python module was not built"
if [[ -x $tests ]]; then no_tests=; fi
wait "$warm_up"
export PYTHONPATH=$build/package${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
if [[ ! $rehearse ]]; then export FOURSTROKE_TEST_DEVICE=cuda; fi

# The steps for each backend, in processes of their own.

declare -A timeouts=([cuda]=0 [hopper]=0)
declare -A backends=([cuda]=cuda [hopper]=cuda:hopper)
declare -A pytest_filters=([cuda]='not hopper' [hopper]=hopper)
declare -A gtest_filters=([cuda]='-*Hopper*:*hopper*:Emulator.*' [hopper]='*Hopper*:*hopper*')
declare -A sanitizer_filters=([cuda]='CudaKernel.Random*:CudaKernel.Any*:CudaKernel.EveryShape*:CudaMerge.*:CudaWriteKv.*'
  [hopper]='Hopper.Random*:Hopper.Any*:Hopper.EveryBuild*')

missing() { command -v "$1" >/dev/null || echo "there is no $1"; }

# attempt NAME WHY_NOT SECONDS COMMAND...: for the backend `kind`. One that keeps hanging must leave time for the other.
attempt() {
  local name=$1-$kind why_not=$2
  shift 2
  if [[ $kind == hopper ]] && grep -s '^sm_' "$logs/machine.log" | grep -qv '^sm_90 '; then why_not="the GPU is not sm_90"; fi
  if ((timeouts[$kind] >= 2)); then why_not="two steps of this backend have timed out"; fi
  if [[ $why_not ]]; then record "$name" "skipped: $why_not" && return; fi
  run "$name" "$@"
  if (($? == 124)); then timeouts[$kind]=$((timeouts[$kind] + 1)); fi
}

take_step() {
  local backend=${backends[$kind]} no_gpu=${rehearse:+it needs a GPU}
  local selftest=("$python" -m fourstroke selftest --device "$backend" --alone)
  local bench=("$python" bench/gpu.py --backend "$backend" $rehearse)
  case $1 in
    selftest) attempt "$1" "${no_gpu:-$no_module}" 60 "${selftest[@]}" ;;
    check) attempt "$1" "$no_module" 60 "${bench[@]}" --check ;;
    conformance)
      local command=("$tests" --gtest_brief=1 --gtest_filter="${gtest_filters[$kind]}")
      attempt "$1" "$no_tests" 45 "${command[@]}"
      # With three blocks, each of them draws many tasks.
      if [[ $kind == hopper ]]; then attempt few-sms "${no_gpu:-$no_tests}" 45 env FOURSTROKE_TEST_SMS=3 "${command[@]}"; fi
      ;;
    pytest)
      attempt "$1" "$no_module" 75 "$python" -m pytest -q -rs -p no:cacheprovider tests/python/test_cuda_torch.py \
        -k "${pytest_filters[$kind]}"
      ;;
    benchmark) attempt "$1" "$no_module" 90 "${bench[@]}" ;;
    profile)
      attempt "$1" "${no_gpu:-${no_module:-$(missing ncu)}}" 60 ncu --clock-control none --set full \
        --kernel-name regex:attend --page details --force-overwrite --export "$logs/profile-$kind" "${bench[@]}" --once
      ;;
    *)
      # Without the C++ tests it watches the self-test. PyTorch's cache would hide the ends of the tensors.
      local watched=("$tests" --gtest_brief=1 --gtest_filter="${sanitizer_filters[$kind]}") why_not=
      if [[ $no_tests ]]; then watched=("${selftest[@]}") why_not=$no_module; fi
      attempt "$1" "${no_gpu:-${why_not:-$(missing compute-sanitizer)}}" 60 \
        env FOURSTROKE_TEST_SMS=3 FOURSTROKE_TEST_SEEDS=15 PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
        compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no --kernel-name kns=fourstroke "${watched[@]}"
      ;;
  esac
}

for step in "${all_steps[@]}"; do
  for kind in cuda hopper; do
    if [[ ! $chosen || ,$chosen, == *,$step,* || ,$chosen, == *,$step-$kind,* ]]; then take_step "$step"; fi
  done
done
