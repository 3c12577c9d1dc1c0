#!/usr/bin/env bash
# Usage: scripts/matrix.sh [PATTERN]
# Builds the rows below that match, with warnings as errors, and runs each program's doctor and a few iterations.
# It needs micromamba and pip, and puts 9 GB of toolkits into $MARVIN_BUILD/matrix.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
mkdir -p "${MARVIN_BUILD:-build}/matrix"
folder=$(readlink -f "${MARVIN_BUILD:-build}/matrix")

# CUDA, cuDNN, g++, precision, architectures. Every CUDA and every g++ meets every precision.
# "syntax" instantiates and checks all host and sm_90a code, but generates none. docs/building.md repeats this table.
rows='12.6 9.8 12 half 75,90
12.6 9.8 12 bfloat16 syntax
12.6 9.8 12 float syntax
12.6 9.8 12 double syntax
12.9 9.29 14 half syntax
12.9 9.29 14 bfloat16 80,90
12.9 9.8 14 float syntax
12.9 9.8 14 double 86
13.5 9.29 14 half 90,100,121
13.5 9.29 12 bfloat16 syntax
13.5 9.29 12 float 89,120
13.5 9.29 14 double syntax'

# Usage: from_conda NAME PACKAGE...
from_conda() {
  [[ -e $folder/$1/done ]] && return
  micromamba create --yes --prefix "$folder/$1" --override-channels --channel conda-forge "${@:2}" &&
    touch "$folder/$1/done"
}

# Usage: from_pip NAME ARGUMENT...
from_pip() {
  [[ -e $folder/$1/done ]] && return
  python3 -m pip install --quiet --upgrade --target "$folder/$1" "${@:2}" && touch "$folder/$1/done"
}

build_and_run() {
  local cuda=$1 cudnn=$2 gcc=$3 precision=$4 archs=$5 program=$6 home=$folder/cuda-$1
  if [[ $cuda == 12.* ]]; then # The wheels of CUDA 12 hold no nvcc.
    from_conda "cuda-$cuda" "cuda-version=$cuda" cuda-nvcc-impl libcublas-dev || return
  else
    from_pip "cuda-$cuda" "cuda-toolkit[nvcc,cccl,cublas]==$cuda.*" || return
    home+=/nvidia/cu${cuda%.*}
  fi
  local wheel=nvidia-cudnn-cu${cuda%.*} nccl=nvidia-nccl-cu${cuda%.*} target=(--arch "$archs")
  [[ $archs != syntax ]] || target=(--arch 90 -c --fdevice-syntax-only -Xcompiler=-fsyntax-only)
  from_pip "$wheel-$cudnn" --no-deps "$wheel==$cudnn.*" &&
    from_pip "$nccl" --no-deps "$nccl==2.28.*" &&
    from_conda "g++-$gcc" "gxx=$gcc" &&
    CUDA_HOME=$home PYTHONPATH=$folder/$nccl ./compile.sh --cudnn "$folder/$wheel-$cudnn/nvidia/cudnn" \
      -ccbin "$folder/g++-$gcc/bin/g++" --precision "$precision" "${target[@]}" \
      -Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror -o "$program" || return
  [[ $archs != syntax ]] || return 0
  # Machine code for other cards cannot run on this machine's.
  local card
  card=$(nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader) || card=none
  [[ ,$archs, == *,${card/./},* ]] || local -x CUDA_VISIBLE_DEVICES=''
  "$program" doctor &&
    "$program" train models/lenet/net.json --set train.max_iter=5 --set train.test_iter=1 --set "train.path=$program"
}

mapfile -t chosen < <(grep -e "${1:-}" <<<"$rows")
((${#chosen[@]})) || { echo "matrix.sh: no row matches '$1'" >&2 && exit 2; }
failed=0
for row in "${chosen[@]}"; do
  read -ra words <<<"$row"
  program=$folder/marvin-${row//[ ,]/_} result=ok SECONDS=0
  if ! build_and_run "${words[@]}" "$program" </dev/null >"$program.log" 2>&1; then
    tail -n 30 "$program.log"
    result="FAILED: see $program.log" failed=$((failed + 1))
  fi
  echo "$row: $result ($SECONDS s)"
done
echo "$((${#chosen[@]} - failed)) passed, $failed failed, 0 skipped"
((failed == 0))
