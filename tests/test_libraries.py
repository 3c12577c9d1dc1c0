"""What the header asks of CUDA and cuDNN, and `marvin doctor`. Preloaded functions stand in for other libraries."""

import re
import shlex
import subprocess

import pytest
from support.commands import ROOT, assert_mentions, call, gpu_count, spawn

PUBLIC_HEADERS = {"cublasLt.h", "cuda.h", "cudaTypedefs.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_runtime.h", "cudnn.h"}
PUBLIC_HEADERS |= {"cooperative_groups.h", "cuda_pipeline.h", "mma.h", "nccl.h"}


@pytest.fixture(scope="module")
def include_flags():
    printed = subprocess.run([ROOT / "compile.sh", "--dry-run"], capture_output=True, text=True, check=True).stdout
    folders = [word[2:] for word in shlex.split(printed.splitlines()[-1]) if word.startswith("-I")]
    return [f"-I{folder}{below}" for folder in folders for below in ("", "/cccl")]


def run_compiler(source, *flags):
    command = ["g++", "-std=c++20", "-DMARVIN_CPU_ONLY", *flags, "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


def preloading(folder, **results):
    functions = "".join(f'extern "C" long {name}() {{ return {result}; }}' for name, result in results.items())
    assert run_compiler(functions, "-shared", "-o", folder / "other.so").returncode == 0
    return {"LD_PRELOAD": str(folder / "other.so")}


def test_only_public_headers_of_the_toolkit_are_included(include_flags):
    included = set(re.findall(r"^#\s*include <(.+)>", (ROOT / "marvin.hpp").read_text(), re.MULTILINE))
    nvidias = {name for name in included if re.match(r"_|cu|nv|nccl|crt/|thrust/|device_|sm_|cooperative|mma", name)}
    assert "cudnn.h" in nvidias
    assert nvidias <= PUBLIC_HEADERS


@pytest.mark.parametrize(
    ("cuda", "cudnn", "errors"), [(12050, (9, 8), 0), (12040, (9, 8), 1), (13000, (9, 7), 1), (13000, (8, 9), 1)]
)
def test_an_unsupported_version_gives_one_error(tmp_path, cuda, cudnn, errors):
    for name in PUBLIC_HEADERS:
        (tmp_path / name).touch()
    versions = [f"-DCUDART_VERSION={cuda}", f"-DCUDNN_MAJOR={cudnn[0]}", f"-DCUDNN_MINOR={cudnn[1]}"]
    done = run_compiler(f'#include "{ROOT}/marvin.hpp"', "-E", "-o/dev/null", f"-I{tmp_path}", *versions)
    assert re.findall(r"error: (.*?CUDA 12.6)?", done.stderr) == ['#error "Marvin needs CUDA 12.6'] * errors


def test_faulty_engines_are_denied_and_no_others(include_flags):
    # The version, architecture, unknown and engine; whether it is fused, 3D and on tensor cores; the storage.
    faulty = [
        "90800, 90, Output, 23, false, true, true, Half",
        "91400, 90, Output, 23, false, true, true, BFloat16",
        "91400, 90, Output, 4, true, true, true, Half",
        "91900, 90, Input, 23, false, true, true, Half",
        "91002, 80, Filter, 4, false, true, true, Float",
        "92301, 86, Output, 5, false, false, false, Half",
        "92900, 120, Filter, 63, false, false, true, Half",
    ]
    sound = [
        "91500, 90, Output, 23, false, true, true, Half",
        "91400, 90, Output, 23, false, false, true, Half",
        "91400, 90, Output, 4, false, true, true, Half",
        "91500, 90, Output, 4, true, true, true, Half",
        "91900, 90, Input, 23, true, true, true, Half",
        "91002, 80, Filter, 4, false, true, false, Float",
        "91600, 80, Filter, 4, false, true, true, Float",
        "92301, 90, Output, 5, false, false, false, Half",
        "92900, 90, Filter, 63, false, false, true, Half",
    ]
    lines = [f'#include "{ROOT}/src/convolution/cudnn_faults.hpp"', "using enum marvin::Unknown;"]
    lines += [f"using marvin::Element::{name};" for name in ("Half", "BFloat16", "Float")]
    lines += [f"static_assert(marvin::cudnn::is_faulty({{{offer}}}));" for offer in faulty]
    lines += [f"static_assert(!marvin::cudnn::is_faulty({{{offer}}}));" for offer in sound]
    done = run_compiler("\n".join(lines), "-fsyntax-only", *include_flags)
    assert done.returncode == 0, done.stderr


def test_doctor_finds_nothing_wrong_with_this_build(tmp_path):
    report = spawn("doctor", folder=tmp_path, CUDA_VISIBLE_DEVICES="").succeeded().out
    assert re.search(r"^cuDNN +built with (9\.\d+\.\d+), loaded \1 from /.*libcudnn", report, re.MULTILINE)
    assert_mentions(report, "Driver", "cuBLASLt", "NCCL", "on the CPU", "Nothing to fix")


@pytest.mark.parametrize("precision", ["half", "float", "double", "bfloat16"])
@pytest.mark.gpu
def test_doctor_checks_each_library_on_each_card(precision):
    report = call("doctor", precision=precision).succeeded().out
    assert [report.count(f"by the {engine} engine") for engine in ("cudnn", "cublas")] == [gpu_count()] * 2


@pytest.mark.parametrize(
    ("results", "words"),
    [({"cudnnGetVersion": 90100}, ["9.1.0", "older", "compile.sh"]), ({"cudnnGetCudartVersion": 11080}, ["CUDA 11"])],
)
def test_doctor_names_a_cudnn_that_does_not_suit(tmp_path, results, words):
    done = spawn("doctor", folder=tmp_path, CUDA_VISIBLE_DEVICES="", **preloading(tmp_path, **results))
    assert done.status == 1
    assert_mentions(done.out.partition("To fix:")[2], *words)


@pytest.mark.gpu
def test_a_net_is_refused_a_cudnn_that_does_not_suit(tmp_path):
    net = ROOT / "models/lenet/net.json"
    other = preloading(tmp_path, cudnnGetCudartVersion=11080)
    done = spawn("time", net, "--shape=data=2,1,28,28", "--device=0", folder=tmp_path, **other)
    assert done.status == 1
    assert_mentions(done.err, "cuDNN", "CUDA 11")
