#!/usr/bin/env bash
# Usage: scripts/sanitize.sh [FOLDER [arguments for run_nets.py]]
# Trains each net under FOLDER (default: models) at batch 2 on random data: once plainly, which chooses its plans, then
# under compute-sanitizer's memcheck, racecheck and initcheck at once. Only Marvin's own kernels are instrumented.
# SANITIZE_SECONDS limits each run (default: 600). racecheck follows the first block of each launch, or all of them with
# SANITIZE_BLOCKS=all, which suits only small nets. The nets take turns, because a large one needs up to 100 GB.
set -euo pipefail
checkout=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
# The racecheck of CUDA 13.0 crashes when it is given a kernel filter.
if ! [[ $(compute-sanitizer --version 2>&1) =~ Version\ ([0-9]+) && ${BASH_REMATCH[1]} -ge 2026 ]]; then
  echo "sanitize.sh: needs compute-sanitizer 2026 or newer; run 'pip install nvidia-cuda-sanitizer-api'," \
    "and put its nvidia/cu13/compute-sanitizer first on the PATH" >&2
  exit 1
fi

# The libraries say that they cannot do something by a failing call, which is no finding.
options="--error-exitcode 9 --print-limit 5 --report-api-errors no --kernel-name kns=marvin"
racecheck="racecheck --kernel-name-exclude kns=each_kernel" # It watches shared memory, which that kernel never uses.
[[ ${SANITIZE_BLOCKS:-} == all ]] || racecheck+=" --racecheck-filter-cluster-id 0"
tools=()
for tool in memcheck "$racecheck" initcheck; do
  tools+=(--under "timeout -s KILL ${SANITIZE_SECONDS:-600} compute-sanitizer --tool $tool $options")
done
exec "$checkout/scripts/run_nets.py" "${1:-$checkout/models}" --batch 2 "${tools[@]}" "${@:2}"
