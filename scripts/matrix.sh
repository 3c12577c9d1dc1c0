#!/usr/bin/env bash
# Usage: scripts/matrix.sh [PATTERN]
# Builds the rows below that match, with warnings as errors, and runs each program's doctor and a few iterations.
# It needs micromamba and pip, and puts 15 GB of toolkits into $MARVIN_BUILD/matrix.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
mkdir -p "${MARVIN_BUILD:-build}/matrix"
folder=$(readlink -f "${MARVIN_BUILD:-build}/matrix")

# CUDA, cuDNN, g++, precision, architectures. Both compilers meet every precision.
rows='12.6 9.8 12 float 75
12.9 9.8 12 bfloat16 80,86
12.9 9.29 14 half 90
12.9 9.8 14 double 89
13.0 9.14 12 half 90,compute_75
13.5 9.29 12 double 100
13.5 9.29 14 float 120
13.5 9.29 14 bfloat16 90,107,121'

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
  local wheel=nvidia-cudnn-cu${cuda%.*} nccl=nvidia-nccl-cu${cuda%.*}
  from_pip "$wheel-$cudnn" --no-deps "$wheel==$cudnn.*" &&
    from_pip "$nccl" --no-deps "$nccl==2.28.*" &&
    from_conda "g++-$gcc" "gxx=$gcc" zlib &&
    CUDA_HOME=$home PYTHONPATH=$folder/$nccl ./compile.sh --cudnn "$folder/$wheel-$cudnn/nvidia/cudnn" \
      -ccbin "$folder/g++-$gcc/bin/g++" --precision "$precision" --arch "$archs" \
      -Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror -o "$program" &&
    "$program" doctor &&
    "$program" train models/lenet/net.json --set train.max_iter=5 --set train.test_iter=1 --set "train.path=$program"
}

echo '| CUDA | cuDNN | g++ | Precision | Architectures | Result |'
echo '|---|---|---|---|---|---|'
status=0
while read -ra row; do
  program=$folder/marvin-$(IFS=_ && echo "${row[*]//,/_}")
  result=built
  build_and_run "${row[@]}" "$program" </dev/null >"$program.log" 2>&1 || result="FAILED: see $program.log" status=1
  printf '| %s ' "${row[@]}" && echo "| $result |"
done < <(grep -e "${1:-}" <<<"$rows")
exit "$status"
