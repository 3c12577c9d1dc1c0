#!/usr/bin/env bash
# Usage: tests/build.sh [marvin|embedding|fuzz|half|float|double|bfloat16]...
# Builds what the tests load, where stale: the program, tests/embedding/, and tests/harness.cu as a library per precision.
# MARVIN_BUILD is the output folder. MARVIN_TEST_CUDA=1 or 0 forces the GPU code of the last two on or off.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
build=${MARVIN_BUILD:-build}

targets=("$@")
(($#)) || targets=(marvin embedding half float double bfloat16)
for target in "${targets[@]}"; do
  [[ $target =~ ^(marvin|embedding|fuzz|half|float|double|bfloat16)$ ]] || {
    echo "build.sh: unknown target '$target'; choose marvin, embedding, fuzz, half, float, double or bfloat16" >&2
    exit 2
  }
done

# xargs bounds the number of jobs by calling this script again for each target.
if ((${#targets[@]} > 1)); then
  printf '%s\n' "${targets[@]}" | xargs -n 1 -P "$(nproc)" tests/build.sh
  exit
fi

strict=(-Werror all-warnings "-Xcompiler=-Wall,-Wextra,-Werror")
gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sed -n '1{/^[0-9.]*$/p}') || gpu=''
if [[ $target == marvin ]]; then
  output=$build/marvin inputs=(marvin.cu marvin.hpp) flags=("${strict[@]}")
elif [[ $target == embedding ]]; then
  output=$build/test/embedding inputs=(marvin.hpp tests/embedding/* examples/*.cu tools/benchmark/*.cu)
  flags=(--source tests/embedding/host.cu)
  if [[ ${MARVIN_TEST_CUDA:-${gpu:+1}} == 1 ]]; then
    flags+=(--arch "${gpu:-90}" "${strict[@]}" tests/embedding/examples.cu)
  else
    flags+=(--cpu-only -O0 -Wall -Wextra -Werror -x c++ tests/embedding/examples.cu)
  fi
elif [[ $target == fuzz ]]; then
  output=$build/test/fuzz
  mapfile -t inputs < <(find tests/fuzz.cpp src -type f | LC_ALL=C sort)
  export CXX=clang++
  flags=(--source tests/fuzz.cpp --cpu-only -O0 "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)
else
  output=$build/test/libmarvin_$target.so
  mapfile -t inputs < <(find tests/harness.cu src -type f | LC_ALL=C sort)
  # All four libraries share one process. Each must keep its own statics, which GNU unique symbols would merge.
  private=(-fPIC -fvisibility=hidden -fvisibility-inlines-hidden -fno-gnu-unique)
  flags=(--source tests/harness.cu --precision "$target" --no-nccl)
  flags+=(-shared -Xlinker -Bsymbolic -Xlinker --exclude-libs=ALL)
  if [[ ${MARVIN_TEST_CUDA:-${gpu:+1}} == 1 ]]; then
    flags+=(--arch "${gpu:-90}" "${strict[@]}" "${private[@]/#/-Xcompiler=}")
  else
    flags+=(--cpu-only -O1 -Wall -Wextra -Werror "${private[@]}")
  fi
fi

mkdir -p "$(dirname "$output")"
exec 9>"$output.lock"
flock 9

# Staleness goes by content and command, since copying a tree to another machine changes both times and toolkits.
compile=(./compile.sh "${flags[@]}" -o "$output.partial")
stamp=$({ "${compile[@]}" --dry-run && sha256sum "${inputs[@]}"; } | sha256sum)
[[ -f $output && -f $output.stamp && $(<"$output.stamp") == "$stamp" ]] && exit

"${compile[@]}" >"$output.log" 2>&1 || {
  cat "$output.log" >&2
  echo "build.sh: $output failed" >&2
  exit 1
}
mv "$output.partial" "$output"
echo "$stamp" >"$output.stamp"
echo "Built $output in $SECONDS s"
