"""tools/benchmark on the CPU, with nets that hold every layer that its peers know."""

import json
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
from support.commands import BINARY, ROOT, assert_mentions
from support.nets import activation, convolution, dropout, inner_product, layer, loss, memory_data, pooling, softmax

PEERS = [pytest.param(p, marks=pytest.mark.skipif(not find_spec(p), reason=f"needs {p}")) for p in ("torch", "jax")]

CLASSIFIER = [
    memory_data("data label", 2),
    convolution("data", "a", 8, 3, stride=2, padding=1),
    activation("a"),
    layer("LRN", "a", "b", alpha=2, local_size=4),
    pooling("b", "c", 3, stride=2),
    convolution("c", "d", 8, 3, padding=2, dilation=2, group=2),
    layer("ElementWise", "c d", "e", mode="ElementWise_SUM", coeff=[1, -2]),
    pooling("e", "f", 3, "average_include", stride=2, padding=1),
    dropout("f"),
    inner_product("f", "g", 10),
    softmax("g", "prob"),
    loss("prob label"),
]
SEGMENTER = [
    memory_data("data label", 2),
    convolution("data", "a", 4, 3, padding=1, bias_term=False),
    layer("BatchNormalization", "a", "a", name="norm", mode="Spatial"),
    pooling("a", "b", 2),
    layer("Deconvolution", "b", "c", num_output=6, window=4, stride=2, padding=1, group=2),
    layer("Concat", "a c", "d"),
    convolution("d", "e", 3, 1),
    softmax("e", "prob"),
    loss("prob label"),
]


def benchmark(folder, nets, *options):
    """`nets` maps an input shape to layers."""
    operands = []
    for index, (shape, layers) in enumerate(nets.items()):
        (folder / f"{index}.json").write_text(json.dumps({"train": {"path": "out"}, "test": {}, "layers": layers}))
        operands.append(f"{folder}/{index}.json={shape}")
    command = [sys.executable, "-m", "tools.benchmark", *operands, "--device=cpu", f"--marvin={BINARY}", *options]
    return subprocess.run([*command, f"--json={folder}/out.json"], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_agrees_and_is_timed(tmp_path, peer):
    nets = {"2,3,15,19": CLASSIFIER, "2,1,4,6,8": SEGMENTER}
    done = benchmark(tmp_path, nets, "--modes", "train", "infer", "--peers", peer)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["mode"] for row in rows] == ["train", "infer"] * 2
    assert all(row["runs"][peer]["difference"] < 0.01 for row in rows[1::2])
    ratios = [row["runs"][peer]["ms"] / row["runs"]["marvin"]["ms"] for row in rows[::2]]
    assert f"**{(ratios[0] * ratios[1]) ** 0.5:.2f}**" in done.stdout


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_that_disagrees_gets_no_ratio(tmp_path, peer):
    altered = tmp_path / "altered"
    altered.write_text(f'#!/bin/sh\n[ "$1" = extract ] && set -- "$@" --set b.alpha=0\nexec "{BINARY}" "$@"\n')
    altered.chmod(0o755)
    done = benchmark(tmp_path, {"2,3,15,19": CLASSIFIER}, "--modes", "infer", "--peers", peer, f"--marvin={altered}")
    assert done.returncode == 1
    assert_mentions(done.stdout, "differs from Marvin's")
    assert "Geometric mean" not in done.stdout


def test_a_layer_that_the_peers_lack_is_named(tmp_path):
    done = benchmark(tmp_path, {"2,3": [memory_data("data", 2), layer("LSTM", "data", "memory")]})
    assert done.returncode == 1
    assert_mentions(done.stderr, "LSTM", "memory")


def test_the_chart_shows_the_ratio_to_the_faster_peer(tmp_path):
    runs = {"marvin": {"ms": 2}, "torch": {"ms": 9}, "jax": {"ms": 5}}
    (tmp_path / "rows.json").write_text(json.dumps([{"name": "a<b", "mode": "train", "runs": runs}]))
    command = [sys.executable, "-m", "tools.benchmark.chart", tmp_path / "rows.json"]
    chart = ElementTree.fromstring(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert {"a<b", "2.50"} <= set(chart.itertext())
