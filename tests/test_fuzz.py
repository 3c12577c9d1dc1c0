"""libFuzzer on the net parser and every file reader, under ASan and UBSan.

By default each target gets a fixed number of inputs from a fixed seed. `--fuzz-seconds 600` runs them in earnest.
"""

import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import files
from support.commands import BUILD, ROOT, registry
from support.random_net import RandomNet

RELEASE = ROOT / "tests/releases/0.2.0"


def nets(folder):
    shutil.copytree(ROOT / "tests/golden", folder, dirs_exist_ok=True)
    for path in sorted(folder.glob("*/net.json")):
        yield re.sub(r'"(\w+\.tensor)"', rf'"{path.parent.name}/\1"', path.read_text()).encode()
    for seed in range(20):
        net = RandomNet(seed)
        source = {"type": "PlaceHolderData", "phase": "TrainingTesting"}
        layers = [source | {"name": name, "out": name, "dim": array.shape} for name, array in net.data.items()]
        layers += [each | source if each["type"] == "Variable" else each for each in net.layers]
        yield json.dumps({"train": {"path": "out"}, "layers": layers}).encode()
    for kind, entry in registry().items():
        keys = {each["key"]: each["example" if each["required"] else "default"] for each in entry["attributes"]}
        keys = {key: value for key, value in keys.items() if value is not None}
        subject = keys | {"type": kind, "name": "y", "in": ["x"] * entry["inputs"][0], "out": "y"}
        layers = [source | {"name": "x", "out": "x", "dim": [2, 5, 6, 7]}, subject]
        layers.append({"type": "Loss", "name": "loss", "in": ["y", "y"], "mode": "SmoothL1"})
        yield b'\xef\xbb\xbf/* \\ */{"train": {"path": "\\u00e9"}, // \n"layers": %b}' % json.dumps(layers).encode()


def tensors(_):
    yield (RELEASE / "out.marvin").read_bytes()
    for kind in files.TYPES:
        array = np.arange(6).reshape(1, 2, 3).astype(kind)
        yield files.encode([("fc.bias", array), ("", array[0, 0, 0:1])])
        for saved in (array, np.asfortranarray(array).astype(kind.newbyteorder(">"))):
            np.lib.format.write_array(content := io.BytesIO(), saved, (kind.itemsize % 3 + 1, 0))
            yield content.getvalue()


def state(folder):
    shutil.copy(RELEASE / "out.marvin", folder / "input.marvin")
    yield (RELEASE / "out.state").read_bytes()


def text(_):
    yield b"iteration,phase,layer,loss,accuracy,learning_rate\n0,train,loss,1.5,0.25,0.01\n20,test,loss,1,,0.01\n"
    yield b"context\nproblem\n8000000000000000\nplan"
    yield b"\xef\xbb\xbfdata.tensor\r\n\r\n  label.tensor flags.tensor\n"


def dictionary():
    attributes = [each for entry in registry().values() for each in entry["attributes"]]
    words = [*registry(), *(word for each in attributes for word in each.get("choices") or [])]
    tokens = [*words, *(rf"\"{each['key']}\":" for each in attributes), "2147483647", "1048576", "65536", "1e30", "-1"]
    return "".join(f'"{token}"\n' for token in sorted(set(tokens)))


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    trial = [
        "clang++",
        "-fsanitize=fuzzer,address,undefined",
        "-xc++",
        "-",
        "-o",
        tmp_path_factory.mktemp("fuzz") / "a",
    ]
    source = b'extern "C" int LLVMFuzzerTestOneInput() { return 0; }'
    if not shutil.which("clang++") or subprocess.run(trial, input=source, check=False).returncode != 0:
        pytest.skip("needs clang++ and its libFuzzer: on Debian, the packages clang and libclang-rt-dev")
    subprocess.run([ROOT / "tests/build.sh", "fuzz"], check=True)
    return BUILD / "test/fuzz"


@pytest.mark.parametrize(("seeds", "runs"), [(nets, 300), (tensors, 1000), (state, 100), (text, 1000)])
def test_no_input_crashes_hangs_or_leaks(fuzzer, tmp_path, request, seeds, runs):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "corpus").mkdir()
    for index, content in enumerate(seeds(tmp_path)):
        (tmp_path / f"corpus/{index}").write_bytes(content)
    (tmp_path / "words").write_text(dictionary())
    seconds = request.config.getoption("--fuzz-seconds")
    length = (
        [f"-max_total_time={seconds}", "-entropic_scale_per_exec_time=1"] if seconds else [f"-runs={runs}", "-seed=1"]
    )
    command = [fuzzer, "corpus", "-dict=words", "-timeout=60", "-verbosity=0", "-print_final_stats=1", *length]
    environment = os.environ | {"MARVIN_FUZZ": seeds.__name__, "UBSAN_OPTIONS": "print_stacktrace=1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    print(seeds.__name__, re.search(r"number_of_executed_units: \d+", done.stderr)[0])
