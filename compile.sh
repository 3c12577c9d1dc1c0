#!/usr/bin/env bash
# Finds CUDA, cuBLAS and cuDNN, prints one nvcc command and runs it. See docs/building.md.
set -euo pipefail
shopt -s nullglob

usage() {
  cat <<'END'
Usage: compile.sh [switches] [arguments for nvcc]

  --precision P    half (default), float, double or bfloat16
  --arch A[,A..]   GPU architectures: 86, 8.6 or sm_86; compute_86 for PTX (default: this machine's GPUs)
  --cudnn DIR      use the cuDNN in DIR (default: $CUDNN_HOME, else the newest found)
  --fetch-toolkit  first install NVIDIA's pip wheels into cuda-wheels/ (CUDA 13.0; or as in --fetch-toolkit=13.5)
  --no-nccl        do not link NCCL, which training on several GPUs needs (default: link it if found)
  --opencv         link OpenCV and define MARVIN_OPENCV
  --force-inlines  define _FORCE_INLINES
  --source FILE    compile FILE instead of marvin.cu
  --cpu-only       compile with $CXX or g++ alone: a quicker build that cannot use a GPU
  -o FILE          the output (default: the source's path without its extension)
  --dry-run        print the command without running it

Any other argument goes to nvcc. CUDA_HOME picks the toolkit.
END
}

die() {
  echo "compile.sh: $*" >&2
  exit 1
}

# Prints the folder under the prefix $1 that holds the header or library $2.
folder_of() {
  local dir
  for dir in "$1"/{,targets/*-linux/}{include,lib64,lib} "$1"/{include,lib}/*-linux-gnu; do
    if [[ -e $dir/$2 ]]; then echo "$dir" && return; fi
  done
  return 1
}

# ---- Switches
checkout=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
[[ $checkout != "$(pwd -P)" ]] || checkout=.
source=$checkout/marvin.cu output='' precision=half archs='' cudnn_home=${CUDNN_HOME:-}
fetch='' wants_nccl=true opencv=false cpu_only=false dry_run=false extra=() host=()
while (($#)); do
  case $1 in --precision=* | --arch=* | --cudnn=* | --source=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;; esac
  case $1 in --precision | --arch | --cudnn | --source | -o) [[ ${2:-} ]] || die "$1 needs a value" ;; esac
  case $1 in
    --precision) precision=$2 && shift ;;
    --arch) archs=$2 && shift ;;
    --cudnn) cudnn_home=$2 && shift ;;
    --source) source=$2 && shift ;;
    -o) output=$2 && shift ;;
    --fetch-toolkit) fetch=13.0 ;;
    --fetch-toolkit=*) fetch=${1#*=} ;;
    --no-nccl) wants_nccl=false ;;
    --opencv) opencv=true ;;
    --force-inlines) extra+=(-D_FORCE_INLINES) ;;
    --cpu-only) cpu_only=true ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    -ccbin | --compiler-bindir) host=("${@:1:2}") && extra+=("$1") ;;
    -ccbin=* | --compiler-bindir=*) host=("$1") && extra+=("$1") ;;
    *) extra+=("$1") ;;
  esac
  shift
done
case $precision in
  half) datatype=0 compute=float ;;
  float) datatype=1 compute=float ;;
  double) datatype=2 compute=double ;;
  bfloat16) datatype=3 compute=float ;;
  *) die "unknown precision '$precision'; choose half, float, double or bfloat16" ;;
esac
[[ -f $source ]] || die "the source file $source does not exist"
: "${output:=$(dirname "$source")/$(basename "${source%.*}")}"
[[ ! $output -ef $source ]] || die "the output would replace $source; name another with -o"

# ---- NVIDIA's wheels
wheels=$(readlink -f "$checkout")/cuda-wheels
fetch_toolkit() {
  [[ $fetch =~ ^13\.[0-9]+$ ]] || die "--fetch-toolkit takes a version of CUDA 13, such as 13.0, not '$fetch'"
  local driver packages=("cuda-toolkit[nvcc,cccl,cublas,nvrtc]==$fetch.*" 'nvidia-cudnn-cu13==9.19.*')
  packages+=('nvidia-nccl-cu13==2.28.*')
  [[ -f $wheels/packages && $(<"$wheels/packages") == "${packages[*]}" ]] && return
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=''
  if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
    die "the wheels are CUDA 13, which needs driver 580, not ${BASH_REMATCH[1]}; update it, or install CUDA 12.9"
  fi
  python3 -m pip --version &>/dev/null || die "--fetch-toolkit needs python3 with pip; install python3-pip"
  echo "Installing ${packages[*]} into $wheels"
  rm -rf "$wheels.partial"
  python3 -m pip install --disable-pip-version-check --target "$wheels.partial" "${packages[@]}" ||
    die "pip could not install the toolkit; its messages are above"
  echo "${packages[*]}" >"$wheels.partial/packages"
  rm -rf "$wheels" && mv "$wheels.partial" "$wheels"
}
if [[ $fetch ]]; then
  fetch_toolkit
  unset CUDA_HOME
fi

# ---- CUDA
mapfile -t sites < <(python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' 2>/dev/null)
sites=("$wheels" "${sites[@]}")
candidates=("$wheels"/nvidia/cu*/bin/nvcc "$(command -v nvcc || true)")
candidates+=({"${CONDA_PREFIX:-/usr}",/usr/local/cuda,/opt/cuda}/bin/nvcc)
for site in "${sites[@]}"; do candidates+=("$site"/nvidia/cu*/bin/nvcc); done
[[ -z ${CUDA_HOME:-} ]] || candidates=("$CUDA_HOME/bin/nvcc")
for nvcc in "${candidates[@]}" ''; do [[ ! -x $nvcc ]] || break; done
[[ $nvcc ]] || die "nvcc not found${CUDA_HOME:+ in $CUDA_HOME/bin}; point CUDA_HOME at a CUDA toolkit," \
  "or add --fetch-toolkit to install one into this checkout without root"
nvcc=$(readlink -f "$nvcc") # Started through a link, nvcc does not find its toolkit.

# nvcc may be a wrapper script, so ask it where it lives.
probe=$("$nvcc" --dryrun -E -x cu /dev/null "${host[@]}" 2>&1) ||
  die "$nvcc does not run (is g++ installed?): ${probe##*$'\n'}"
[[ $probe =~ _HERE_=([^$'\n']+).*__CUDACC_VER_MAJOR__=([0-9]+) ]] || die "$nvcc does not report a CUDA version"
cuda=$(dirname "${BASH_REMATCH[1]}") major=${BASH_REMATCH[2]}
((major >= 12)) || die "$nvcc is CUDA $major, but Marvin needs 12.6 or newer; set CUDA_HOME, or add --fetch-toolkit"

# ---- cuBLAS and cuDNN
prefixes=("$cuda" ${CONDA_PREFIX:+"$CONDA_PREFIX"})
for site in "${sites[@]}"; do
  prefixes+=("$site/nvidia/cu$major" "$site/nvidia/cublas")
  # The cuDNN wheels for every CUDA unpack to the same folder; only their records tell them apart.
  for _ in "$site/nvidia_cudnn_cu$major"-*.dist-info; do prefixes+=("$site/nvidia/cudnn"); done
  for _ in "$site/nvidia_nccl_cu$major"-*.dist-info; do prefixes+=("$site/nvidia/nccl"); done
done
prefixes+=(/usr/local /usr)

# Prints the header folder and the library folder of the first prefix that has both the header $1 and the library $2.
locate() {
  local prefix include lib
  for prefix in "${prefixes[@]}"; do
    if include=$(folder_of "$prefix" "$1") && lib=$(folder_of "$prefix" "$2"); then
      printf '%s\n' "$include" "$lib" && return
    fi
  done
}
mapfile -t cudart < <(locate cuda_runtime.h libcudart_static.a)
((${#cudart[@]})) || die "the CUDA runtime (cuda_runtime.h, libcudart_static.a) not found in $cuda; install it"
mapfile -t cublas < <(locate cublasLt.h "libcublasLt.so.$major")
((${#cublas[@]})) || die "cuBLAS (cublasLt.h, libcublasLt.so.$major) not found in $cuda; install it"

nccl=()
if $wants_nccl && ! $cpu_only; then mapfile -t nccl < <(locate nccl.h libnccl.so.2); fi

# Prints why the cuDNN library in $1 does not suit a header of version $2 and this CUDA, if Python can load it.
cudnn_fault() {
  local loaded cudart
  read -r loaded cudart < <(python3 -c 'import ctypes, sys; cudnn = ctypes.CDLL(sys.argv[1])
print(cudnn.cudnnGetVersion(), cudnn.cudnnGetCudartVersion())' "$1/libcudnn_graph.so.9" 2>/dev/null) || return 0
  loaded=$((loaded / 10000)).$((loaded / 100 % 100)).$((loaded % 100))
  if ((cudart / 1000 != major)); then
    echo "the cuDNN in $1 is built for CUDA $((cudart / 1000)), but nvcc is CUDA $major"
  elif [[ $loaded != "$2" ]]; then
    echo "the cuDNN library in $1 is $loaded, but its header is $2"
  fi
}

[[ -z $cudnn_home ]] || prefixes=("$(readlink -m "$cudnn_home")")
cudnn=() newest=0 missing="cuDNN 9 (cudnn_version.h, libcudnn.so.9) not found${cudnn_home:+ in $cudnn_home}"
for prefix in "${prefixes[@]}"; do
  include=$(folder_of "$prefix" cudnn_version.h) || continue
  lib=$(folder_of "$prefix" libcudnn.so.9) || continue
  read -r number version < <(awk '$1 == "#define" { v[$2] = $3 + 0 } END {
    a = v["CUDNN_MAJOR"]; b = v["CUDNN_MINOR"]; c = v["CUDNN_PATCHLEVEL"]
    print a * 10000 + b * 100 + c, a "." b "." c }' "$include/cudnn_version.h")
  ((number > newest)) || continue
  fault=$(cudnn_fault "$lib" "$version")
  if [[ $fault ]]; then missing=$fault; else newest=$number cudnn=("$include" "$lib" "$version"); fi
done
((${#cudnn[@]})) || die "$missing; run 'pip install nvidia-cudnn-cu$major', or name another's folder with --cudnn"

# ---- The command
# Appends the arguments that the command does not have yet, since the three libraries often share folders.
add() {
  local new old
  for new; do
    for old in "${command[@]}"; do [[ $new != "$old" ]] || continue 2; done
    command+=("$new")
  done
}

if $cpu_only; then
  command=("${CXX:-g++}" -std=c++20 -O3 "-DDATATYPE=$datatype" -DMARVIN_CPU_ONLY -pthread)
  command+=(-isystem "${cudart[0]}" -isystem "${cudart[0]}/cccl" -x c++ "$source" -x none -o "$output")
  linker=-Wl, quote=''
else
  command=("$nvcc" -std=c++20 -O3 "-DDATATYPE=$datatype" --threads 0)
  [[ $archs ]] || archs=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    grep -E '^[0-9]+\.[0-9]+$' | paste -sd,) || archs=90,compute_75
  for arch in ${archs//,/ }; do
    [[ ${arch/./} =~ ^(sm_|compute_)?([0-9]{2,3}[af]?)$ ]] ||
      die "unknown architecture '$arch'; write it as 86 or sm_86"
    code=${BASH_REMATCH[1]:-sm_} number=${BASH_REMATCH[2]}
    [[ $code$number != sm_90 ]] || number=90a # Hopper's own instructions need the suffix.
    add "-gencode=arch=compute_$number,code=$code$number"
  done
  command+=("$source" -o "$output")
  linker=-Xlinker= quote='"' # nvcc splits linker options at spaces unless they are quoted.
fi

add "-I$checkout" "-I${cudnn[0]}" "-I${cublas[0]}"
# Compilers ignore -I for their own folders, which would let a cudnn.h inside the toolkit win.
[[ ${cudnn[0]} != /usr/include* && ${cudnn[0]} != /usr/local/include ]] || command+=(-include "${cudnn[0]}/cudnn.h")

# The old-style DT_RPATH is searched before LD_LIBRARY_PATH; DT_RUNPATH comes after it.
add "$linker--disable-new-dtags,--no-as-needed"
add "$linker--allow-shlib-undefined" # conda's linker cannot see the system's zlib, which cuDNN loads.
for lib in "${cudnn[1]}" "${cublas[1]}" "${nccl[@]:1}"; do
  add "-L$lib"
  [[ $lib != *' '* ]] || lib=$quote$lib$quote
  add "$linker-rpath=$lib"
done
add "-L${cudart[1]}" "-l:libcublasLt.so.$major" -l:libcudnn.so.9
# libcudnn opens these by name and would take another version's from LD_LIBRARY_PATH, unless they are loaded already.
for part in "${cudnn[1]}"/libcudnn_{graph,heuristic,engines_}*.so.9; do add "-l:${part##*/}"; done
if ((${#nccl[@]})); then add -DMARVIN_NCCL "-I${nccl[0]}" -l:libnccl.so.2; fi
if $cpu_only; then add -lcudart_static -ldl -lrt; fi

if $opencv; then
  flags=$(pkg-config --cflags-only-I --libs-only-L opencv4 2>/dev/null) ||
    die "OpenCV not found by 'pkg-config opencv4'; install libopencv-dev, or leave out --opencv"
  read -ra flags <<<"${flags//-I\//-isystem /}" # As system headers they add no warnings.
  command+=(-DMARVIN_OPENCV "${flags[@]}" -lopencv_core -lopencv_imgproc -lopencv_imgcodecs)
fi
command+=("${extra[@]}")

echo "CUDA $major: $cuda"
echo "cuDNN ${cudnn[2]}: ${cudnn[1]}"
echo "NCCL: ${nccl[1]:-none, so this build trains on one GPU}"
echo "Compiling using StorageT=$precision ComputeT=$compute"
words=()
for word in "${command[@]}"; do
  if [[ $word =~ ^[[:alnum:]_./:=,+-]+$ ]]; then words+=("$word"); else words+=("${word@Q}"); fi
done
echo "${words[*]}"
$dry_run && exit

# ---- Compiling, and the errors that have a known fix
log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0 fix=''
{ "${command[@]}" 2>&1 >&3 | tee "$log" >&2; } 3>&1 || status=$?
((status)) || exit 0
messages=$(<"$log")
if [[ $messages =~ unsupported\ GNU\ version.\ gcc\ versions\ later\ than\ ([0-9]+) ]]; then
  fix="this CUDA takes no g++ after ${BASH_REMATCH[1]}; install that one and add -ccbin g++-${BASH_REMATCH[1]}"
elif [[ $messages =~ memcpy[^\ ]*\ was\ not\ declared ]]; then
  fix="this glibc's string.h clashes with CUDA's headers; add --force-inlines"
elif [[ $messages =~ mathcalls\.h[^$'\n']*exception\ specification\ is\ incompatible ]]; then
  fix="this glibc's math.h is newer than this CUDA knows; use a newer CUDA, as --fetch-toolkit=13.5 does"
fi
[[ -z $fix ]] || echo "compile.sh: $fix" >&2
exit "$status"
