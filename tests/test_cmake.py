"""The CMake package, used from outside the checkout.

The consumer only looks for the header and calls the libraries, as the other tests already pay for compiling it.
"""

import shutil
import subprocess
import tarfile

import pytest
from support.commands import BINARY, ROOT

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")

CONSUMER = """
#include <cublasLt.h>
#include <cudnn.h>
#include <cstdio>
static_assert(__cplusplus >= 202002L);
int main() {
#if __has_include("marvin.hpp")
  std::printf("%d %zu %d", DATATYPE, cudnnGetVersion() / 10000, cublasLtGetVersion() > 0);
#endif
}
"""


def run(*command, folder=None):
    done = subprocess.run([str(word) for word in command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_consumer(folder, language, getting):
    source = "app.cu" if language == "CUDA" else "app.cpp"
    (folder / source).write_text(CONSUMER)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        project(app LANGUAGES {language})
        {getting}
        add_executable(app {source})
        target_link_libraries(app PRIVATE marvin::marvin)""")


def build_and_run(folder, *settings):
    run("cmake", "-S", folder, "-B", folder / "build", *settings)
    run("cmake", "--build", folder / "build")
    return run(folder / "build/app")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The unpacked archive. The tests' own program is put where CMake would build it, and so is up to date."""
    build = tmp_path_factory.mktemp("cmake")
    run("cmake", "-S", ROOT, "-B", build, "-G", "Unix Makefiles")
    shutil.copy(BINARY, build / "bin")
    run("cpack", folder=build)
    [archive] = build.glob("marvin-*.tar.gz")
    with tarfile.open(archive) as content:
        content.extractall(build / "a folder", filter="data")
    [unpacked] = (build / "a folder").iterdir()
    return unpacked


def test_the_archive_trains_its_lenet(prefix, tmp_path):
    brief = ("--device", "cpu", "--set", "train.max_iter=1", "--set", "train.test_iter=0")
    run(prefix / "bin/marvin", "train", prefix / "share/marvin/models/lenet/net.json", *brief, folder=tmp_path)
    assert (tmp_path / "runs/lenet.marvin").exists()
    assert (prefix / "include/marvin.hpp").read_bytes() == (ROOT / "marvin.hpp").read_bytes()


def test_find_package(prefix, tmp_path):
    write_consumer(tmp_path, "CUDA", f"find_package(marvin {prefix.name.split('-')[1]} REQUIRED)")
    assert build_and_run(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CUDA_ARCHITECTURES=75") == "0 9 1"


def test_fetch_content(tmp_path):
    fetching = f'FetchContent_Declare(marvin SOURCE_DIR "{ROOT}")\nFetchContent_MakeAvailable(marvin)'
    write_consumer(tmp_path, "CXX", f"include(FetchContent)\n{fetching}")
    assert build_and_run(tmp_path, "-DMARVIN_OPTIONS=--cpu-only --precision float") == "1 9 1"


def test_a_missing_library_is_named(prefix, tmp_path):
    write_consumer(tmp_path, "NONE", "find_package(marvin REQUIRED)")
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DMARVIN_OPTIONS=--cudnn {tmp_path}"]
    done = subprocess.run(
        ["cmake", "-S", tmp_path, "-B", tmp_path / "build", *settings], capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "cuDNN 9" in done.stderr
