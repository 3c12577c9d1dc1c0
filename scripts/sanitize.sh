#!/usr/bin/env bash
# Usage: scripts/sanitize.sh [FOLDER [arguments for run_nets.py]]
# Trains each net under FOLDER (default: models) at batch 2 on random data: once plainly, which chooses its plans, then
# under compute-sanitizer's memcheck, racecheck and initcheck at once. Only Marvin's own kernels are instrumented.
# SANITIZE_SECONDS limits each run (default: 600).
set -euo pipefail
checkout=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
command -v compute-sanitizer >/dev/null || {
  echo "sanitize.sh: compute-sanitizer not found; it comes with the CUDA toolkit" >&2
  exit 1
}

# The libraries say that they cannot do something by a failing call, which is no finding.
options="--error-exitcode 9 --print-limit 5 --report-api-errors no --kernel-name kns=marvin"
tools=()
for tool in memcheck racecheck initcheck; do
  tools+=(--under "timeout -s KILL ${SANITIZE_SECONDS:-600} compute-sanitizer --tool $tool $options")
done
exec "$checkout/scripts/run_nets.py" "${1:-$checkout/models}" --batch 2 --jobs "$(nproc)" "${tools[@]}" "${@:2}"
