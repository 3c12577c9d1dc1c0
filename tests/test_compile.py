"""compile.sh, against fake toolkits. Their versions are higher than any real one, so the machine's own never win."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import assert_mentions

COMPILE = Path(__file__).resolve().parent.parent / "compile.sh"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_script(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)


def write_cudnn(prefix, minor, include="include", lib="lib"):
    numbers = {"MAJOR": 9, "MINOR": minor, "PATCHLEVEL": 1}
    write(prefix / include / "cudnn_version.h", "".join(f"#define CUDNN_{k} {v}\n" for k, v in numbers.items()))
    for name in ("cudnn", "cudnn_graph", "cudnn_engines_precompiled"):
        write(prefix / lib / f"lib{name}.so.9")
    return prefix


def give_cudnn_a_library(lib, version, cuda):
    source = f"long cudnnGetVersion() {{ return {version}; }} long cudnnGetCudartVersion() {{ return {cuda}; }}"
    command = ["gcc", "-shared", "-xc", "-", "-o", lib / "libcudnn_graph.so.9"]
    subprocess.run(command, input=source, text=True, check=True)


class Machine:
    """A checkout, CUDA 99 with cuDNN 9.70, a Python with no wheels, and no GPU, all under a path with a space."""

    def __init__(self, root):
        self.root = root
        self.checkout, self.cuda, self.site, self.bin = (root / name for name in ("checkout", "cuda", "site", "bin"))
        write(self.checkout / "marvin.cu")
        shutil.copy(COMPILE, self.checkout)
        write_script(
            self.cuda / "bin/nvcc",
            f"""case $1 in
              --dryrun) printf '#$ _HERE_=%s\\n#$ gcc -D__CUDACC_VER_MAJOR__=%s\\n' "${{0%/*}}" "${{CUDA:-99}}" >&2 ;;
              *) printf '%s\\n' "$@" >>'{root}/calls'; printf %s "$NVCC_SAYS" >&2; exit "${{NVCC_STATUS:-0}}" ;;
            esac""",
        )
        for name in ("include/cuda_runtime.h", "include/cublasLt.h", "lib64/libcudart_static.a"):
            write(self.cuda / name)
        write(self.cuda / "lib64/libcublasLt.so.99")
        write_cudnn(self.cuda, 70, lib="lib64")
        write_script(
            self.bin / "python3",
            f"""case "$*" in
              *ctypes*) [ -s "$3" ] && exec '{sys.executable}' "$@" ;;
              '-m pip install'*) echo "$*" >>'{root}/installs'; cp -r '{root}/index' "$6" 2>/dev/null ;;
              *) echo '{self.site}' ;;
            esac""",
        )
        write_script(self.bin / "nvidia-smi", "echo 'No devices were found'; exit 6")
        self.env = {"PATH": f"{self.bin}:{os.environ['PATH']}", "CUDA_HOME": str(self.cuda)}

    def install_cudnn_wheel(self, minor, cuda=99):
        write(self.site / f"nvidia_cudnn_cu{cuda}-9.{minor}.1.dist-info/METADATA")
        return write_cudnn(self.site / "nvidia/cudnn", minor)

    def move_cuda_to_the_index(self):
        """Leaves no CUDA but the wheels that pip would install."""
        wheels = self.root / "index/nvidia/cu99"
        wheels.parent.mkdir(parents=True)
        self.cuda.rename(wheels)

    def run(self, *arguments, **env):
        command = [self.checkout / "compile.sh", *arguments]
        return subprocess.run(command, cwd=self.root, env=self.env | env, capture_output=True, text=True)

    def command(self, *arguments, **env):
        result = self.run("--dry-run", *arguments, **env)
        assert result.returncode == 0, result.stderr
        assert not (self.root / "calls").exists()
        return shlex.split(result.stdout.splitlines()[-1])

    def error(self, *arguments, **env):
        result = self.run(*arguments, **env)
        assert result.returncode == 1
        assert len(result.stderr.splitlines()) == 1
        assert not (self.root / "calls").exists()
        return result.stderr


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve() / "a machine")


def assert_uses_cudnn(command, include, lib):
    """Its headers, link-time libraries and run-time libraries each come before any other's."""
    assert [word for word in command if word.startswith("-I")][1] == f"-I{include}"
    assert next(word for word in command if word.startswith("-L")) == f"-L{lib}"
    assert next(word for word in command if "-rpath" in word) == f'-Xlinker=-rpath="{lib}"'


def test_runs_the_printed_command_once_and_returns_its_status(machine):
    printed = machine.command("-DQUOTED=it's")
    assert printed[0] == str(machine.cuda / "bin/nvcc")
    assert str(machine.checkout / "marvin.cu") in printed
    assert printed[printed.index("-o") + 1] == str(machine.checkout / "marvin")
    assert machine.run("-DQUOTED=it's", NVCC_STATUS="3").returncode == 3
    assert (machine.root / "calls").read_text().splitlines() == printed[1:]


@pytest.mark.parametrize(
    ("arguments", "datatype", "types"),
    [
        ([], 0, "StorageT=half ComputeT=float"),
        (["--precision", "float"], 1, "StorageT=float ComputeT=float"),
        (["--precision=double"], 2, "StorageT=double ComputeT=double"),
        (["--precision", "bfloat16"], 3, "StorageT=bfloat16 ComputeT=float"),
    ],
)
def test_precision(machine, arguments, datatype, types):
    assert f"-DDATATYPE={datatype}" in machine.command(*arguments)
    assert f"Compiling using {types}" in machine.run(*arguments).stdout.splitlines()


@pytest.mark.parametrize(
    ("gpus", "arguments", "codes"),
    [
        ("", [], ["90a,code=sm_90a", "75,code=compute_75"]),
        ("9.0", [], ["90a,code=sm_90a"]),
        ("8.6 12.0 8.6", [], ["86,code=sm_86", "120,code=sm_120"]),
        ("9.0", ["--arch", "sm_80,8.9,compute_90"], ["80,code=sm_80", "89,code=sm_89", "90,code=compute_90"]),
    ],
)
def test_architectures(machine, gpus, arguments, codes):
    if gpus:
        write_script(machine.bin / "nvidia-smi", f"printf '%s\\n' {gpus}")
    generated = [word for word in machine.command(*arguments) if word.startswith("-gencode")]
    assert generated == [f"-gencode=arch=compute_{code}" for code in codes]


def test_other_arguments_pass_through_last_and_in_order(machine):
    others = ["-ccbin", "my g++", "-G", "-Xcompiler", "-Wall", "-Xcompiler", "-Wextra"]
    assert machine.command("--force-inlines", *others)[-8:] == ["-D_FORCE_INLINES", *others]


def test_source_and_output(machine):
    write(machine.root / "my program.cu")
    command = machine.command("--source", "my program.cu")
    assert {"my program.cu", "./my program", f"-I{machine.checkout}"} <= set(command)
    command = machine.command("-o", "else where")
    assert command[command.index("-o") + 1] == "else where"


def test_cpu_only_uses_the_host_compiler(machine):
    command = machine.command("--cpu-only", CXX="my-c++")
    assert command[0] == "my-c++"
    assert {"-DMARVIN_CPU_ONLY", "-lcudart_static"} <= set(command)
    assert not any(word.startswith(("-gencode", "-Xlinker")) for word in command)


def test_opencv(machine):
    write_script(machine.bin / "pkg-config", "echo -I/cv/include -L/cv/lib")
    assert "-DMARVIN_OPENCV" not in machine.command()
    assert {"-DMARVIN_OPENCV", "/cv/include", "-L/cv/lib", "-lopencv_imgcodecs"} <= set(machine.command("--opencv"))
    write_script(machine.bin / "pkg-config", "exit 1")
    assert "OpenCV not found" in machine.error("--opencv")


def test_a_wrapper_on_the_path_leads_to_its_toolkit(machine):
    write_script(machine.bin / "nvcc", f"""exec '{machine.cuda}/bin/nvcc' "$@" """)
    assert_uses_cudnn(machine.command(CUDA_HOME=""), machine.cuda / "include", machine.cuda / "lib64")


def test_the_newest_cudnn_wins(machine):
    machine.install_cudnn_wheel(8)
    assert_uses_cudnn(machine.command(), machine.cuda / "include", machine.cuda / "lib64")
    wheel = machine.install_cudnn_wheel(80)
    assert_uses_cudnn(machine.command(), wheel / "include", wheel / "lib")
    conda = write_cudnn(machine.root / "conda", 90)
    assert_uses_cudnn(machine.command(CONDA_PREFIX=str(conda)), conda / "include", conda / "lib")


def test_a_wheel_for_another_cuda_is_passed_over(machine):
    machine.install_cudnn_wheel(80, cuda=98)
    assert_uses_cudnn(machine.command(), machine.cuda / "include", machine.cuda / "lib64")


def test_a_named_cudnn_wins_though_older(machine):
    old = write_cudnn(machine.root / "old", 2)
    assert_uses_cudnn(machine.command(CUDNN_HOME=str(old)), old / "include", old / "lib")
    include, lib = "include/x86_64-linux-gnu", "lib/x86_64-linux-gnu"
    older = write_cudnn(machine.root / "older", 1, include, lib)
    assert_uses_cudnn(machine.command("--cudnn", "older", CUDNN_HOME=str(old)), older / include, older / lib)


def test_the_parts_of_cudnn_are_pinned_against_ld_library_path(machine):
    assert {
        "-Xlinker=--disable-new-dtags,--no-as-needed",
        "-l:libcudnn.so.9",
        "-l:libcudnn_graph.so.9",
        "-l:libcudnn_engines_precompiled.so.9",
    } <= set(machine.command())


def test_nccl_is_linked_when_found_unless_declined(machine):
    write(machine.site / "nvidia_nccl_cu99-2.99.dist-info/METADATA")
    header, library = (write(machine.site / "nvidia/nccl" / name) for name in ("include/nccl.h", "lib/libnccl.so.2"))
    words = {"-DMARVIN_NCCL", "-l:libnccl.so.2", f"-I{header.parent}", f'-Xlinker=-rpath="{library.parent}"'}
    assert words <= set(machine.command())
    assert words <= set(machine.command("--cudnn", machine.cuda))
    assert not words & {*machine.command("--no-nccl"), *machine.command("--cpu-only")}


def test_cublas_comes_from_a_wheel_when_the_toolkit_lacks_it(machine):
    (machine.cuda / "lib64/libcublasLt.so.99").unlink()
    write(machine.site / "nvidia/cu99/include/cublasLt.h")
    library = write(machine.site / "nvidia/cu99/lib/libcublasLt.so.99")
    assert {f"-L{library.parent}", f'-Xlinker=-rpath="{library.parent}"'} <= set(machine.command())


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("bin/nvcc", "nvcc not found"),
        ("lib64/libcublasLt.so.99", "cuBLAS"),
        ("include/cublasLt.h", "cuBLAS"),
        ("lib64/libcudnn.so.9", "cuDNN"),
        ("include/cudnn_version.h", "cuDNN"),
    ],
)
def test_a_missing_piece_is_named_before_compiling(machine, file, name):
    (machine.cuda / file).unlink()
    assert name in machine.error(CUDNN_HOME=str(machine.cuda))


@pytest.mark.parametrize(
    ("version", "cuda", "words"), [(97001, 98000, ["CUDA 98", "CUDA 99"]), (96902, 99000, ["9.69.2", "9.70.1"])]
)
def test_a_cudnn_library_that_does_not_suit_is_named(machine, version, cuda, words):
    give_cudnn_a_library(machine.cuda / "lib64", version, cuda)
    assert_mentions(machine.error(CUDNN_HOME=str(machine.cuda)), *words, "pip install nvidia-cudnn-cu99")


def test_an_older_cudnn_that_suits_wins_over_one_that_does_not(machine):
    give_cudnn_a_library(machine.cuda / "lib64", 97001, 98000)
    wheel = machine.install_cudnn_wheel(60)
    give_cudnn_a_library(wheel / "lib", 96001, 99010)
    assert_uses_cudnn(machine.command(), wheel / "include", wheel / "lib")


def test_a_cuda_without_cpp20_is_named(machine):
    assert_mentions(machine.error(CUDA="11"), "CUDA 11", "12.6")


def test_the_build_is_one_translation_unit_and_one_blas(machine):
    command = machine.command()
    assert [word for word in command if word.endswith((".cu", ".cpp", ".o", ".a"))] == [f"{machine.checkout}/marvin.cu"]
    assert [word for word in command if word.startswith("-l") and "blas" in word] == ["-l:libcublasLt.so.99"]


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("/usr/include/string.h:652:42: error: \u2018memcpy\u2019 was not declared in this scope", "--force-inlines"),
        ("/usr/include/string.h:652:42: error: 'memcpy' was not declared in this scope", "--force-inlines"),
        ("#error -- unsupported GNU version! gcc versions later than 14 are not supported!", "-ccbin g++-14"),
        (
            "/usr/include/bits/mathcalls.h(79): error: exception specification is incompatible with that of previous",
            "newer CUDA",
        ),
    ],
)
def test_a_known_compiler_error_gets_its_fix(machine, message, fix):
    result = machine.run(NVCC_SAYS=message + "\n", NVCC_STATUS="2")
    assert result.returncode == 2
    said, advice = result.stderr.splitlines()
    assert said == message
    assert fix in advice


def test_any_other_compiler_error_stands_alone(machine):
    assert machine.run(NVCC_SAYS="error: expected a ;\n", NVCC_STATUS="2").stderr == "error: expected a ;\n"


def test_fetch_toolkit_is_offered_installs_once_and_stays_in_use(machine):
    machine.move_cuda_to_the_index()
    assert "--fetch-toolkit" in machine.error()
    fetched = machine.checkout / "cuda-wheels/nvidia/cu99"
    for command in (
        machine.command("--fetch-toolkit"),
        machine.command("--fetch-toolkit"),
        machine.command(CUDA_HOME=""),
    ):
        assert command[0] == str(fetched / "bin/nvcc")
        assert_uses_cudnn(command, fetched / "include", fetched / "lib64")
    (install,) = (machine.root / "installs").read_text().splitlines()
    assert_mentions(install, "cuda-toolkit[nvcc", "==13.0.*", "nvidia-cudnn-cu13")


def test_a_failed_fetch_keeps_the_toolkit_that_was_there(machine):
    machine.move_cuda_to_the_index()
    before = machine.command("--fetch-toolkit")
    shutil.rmtree(machine.root / "index")
    assert "pip could not" in machine.error("--fetch-toolkit=13.5")
    assert machine.command(CUDA_HOME="") == before


def test_nothing_is_fetched_that_the_driver_cannot_run(machine):
    write_script(machine.bin / "nvidia-smi", "echo 550.54.15")
    assert_mentions(machine.error("--fetch-toolkit"), "550", "580")
    assert not (machine.root / "installs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--precision", "quad"], "unknown precision 'quad'"),
        (["--arch", "hopper"], "unknown architecture 'hopper'"),
        (["--fetch-toolkit=12.9"], "not '12.9'"),
        (["-o"], "-o needs a value"),
        (["--source", "gone.cu"], "gone.cu does not exist"),
        (["-o", "checkout/marvin.cu"], "would replace"),
    ],
)
def test_a_bad_argument_is_named(machine, arguments, message):
    assert message in machine.error(*arguments)
