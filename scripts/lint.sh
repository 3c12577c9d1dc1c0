#!/usr/bin/env bash
# Usage: scripts/lint.sh [--fix] [clang-format|clang-tidy|shellcheck|ruff|mypy|merged|models|reference]...
# Runs those checks, or all, each counting as one test. --fix formats C++ and Python, then runs only the checks named.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

venv=${MARVIN_BUILD:-build}/lint-venv
scripts/venv.sh "$venv" scripts/requirements.txt
PATH=$(readlink -f "$venv")/bin:$PATH

# Usage: on_files PATHSPEC... -- COMMAND...
# Runs the command on the matching files, committed or new.
on_files() {
  local pathspecs=() files=() file
  while [[ $1 != -- ]]; do pathspecs+=("$1") && shift; done
  while IFS= read -rd '' file; do
    [[ ! -f $file ]] || files+=("$file")
  done < <(git ls-files -z --cached --others --exclude-standard -- "${pathspecs[@]}")
  "${@:2}" "${files[@]}"
}
cpp=('*.cu' '*.hpp' ':!marvin.hpp')

# The harness includes every part of src/, so this one translation unit covers the C++.
tidy() {
  local found cuda includes
  found=$(./compile.sh --dry-run) || return
  cuda=$(sed -n 's/^CUDA [0-9]*: //p' <<<"$found")
  mapfile -t includes < <(tail -n 1 <<<"$found" | xargs -n 1 | sed -n 's|^-I/|-isystem/|p')
  clang-tidy --quiet tests/harness.cu -- -std=c++20 -x cuda \
    --cuda-host-only --cuda-path="$cuda" --cuda-gpu-arch=sm_90 -nocudalib -Wno-unknown-cuda-version \
    --target="$(uname -m)-linux-gnu" --gcc-toolchain=/usr --sysroot=/ \
    "${includes[@]}" -isystem "$cuda/include/cccl" -DDATATYPE=0
}

check() {
  case $1 in
    clang-format) on_files "${cpp[@]}" -- clang-format --dry-run --Werror ;;
    clang-tidy) tidy ;;
    shellcheck) on_files '*.sh' .ci/run -- shellcheck ;;
    ruff) ruff check --quiet && ruff format --quiet --check ;;
    mypy) on_files '*.py' ':!tests' -- mypy --strict --no-error-summary ;;
    merged) scripts/merge.py --check ;;
    models) models/generate.py --check ;;
    reference) tests/build.sh marvin && "${MARVIN_BUILD:-build}/marvin" layers | diff docs/layers.md - ;;
    *) echo "lint.sh: unknown check '$1'" >&2 && false ;;
  esac
}

if [[ ${1:-} == --fix ]]; then
  shift
  on_files "${cpp[@]}" -- clang-format -i
  ruff check --quiet --fix-only
  ruff format --quiet
  (($#)) || exit 0
fi

(($#)) || set -- clang-format clang-tidy shellcheck ruff mypy merged models reference
failed=0
for name; do
  SECONDS=0
  if check "$name"; then result=ok; else result=FAILED failed=$((failed + 1)); fi
  echo "$name: $result ($SECONDS s)"
done
echo "$(($# - failed)) passed, $failed failed, 0 skipped"
((failed == 0))
