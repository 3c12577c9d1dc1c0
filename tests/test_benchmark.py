"""tools/benchmark on the CPU, with nets that hold every layer that its peers know."""

import json
import shlex
import statistics
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
from support.commands import BINARY, BUILD, ROOT, Marvin, assert_mentions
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
TOWERS = [
    {"type": "UnknownData", "name": "triples", "phase": "TrainingTesting", "out": ["p", "q", "r", "same", "other"]},
    convolution("p q r", "a b c", 4, 3),
    layer("Activation", "a b c", "a b c", name="relu"),
    inner_product("a b c", "x y z", 6),
    layer("Loss", "x y same", "", name="near", mode="Contrastive", margin=6),
    layer("Loss", "x z other", "", name="far", mode="Contrastive", margin=6),
]
SEQUENCES = [
    memory_data("data flags label", 2),
    layer("Reshape", "label", "rows", shape=[-1, 1, 1]),
    layer("LSTM", "data flags", "low", num_output=6),
    layer("Reshape", "low", "steps", shape=[5, -1, 6]),
    layer("LSTM", "steps flags", "high", num_output=8),
    inner_product("high", "score", 7),
    softmax("score", "prob"),
    loss("prob rows"),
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
    nets = {"2,3,15,19": CLASSIFIER, "2,1,4,6,8": SEGMENTER, "4,1,5,5,5": TOWERS, "5,3,7": SEQUENCES}
    done = benchmark(tmp_path, nets, "--modes", "train", "infer", "--peers", peer)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["mode"] for row in rows] == ["train", "infer"] * len(nets)
    assert all(row["runs"][peer]["difference"] < 0.01 for row in rows[1::2])
    ratios = [row["runs"][peer]["ms"] / row["runs"]["marvin"]["ms"] for row in rows[::2]]
    assert f"**{statistics.geometric_mean(ratios):.2f}**" in done.stdout


@pytest.mark.parametrize("peer", PEERS)
def test_a_peer_that_disagrees_gets_no_ratio(tmp_path, peer):
    altered = tmp_path / "altered"
    altered.write_text(f'#!/bin/sh\n[ "$1" = extract ] && set -- "$@" --set b.alpha=0\nexec "{BINARY}" "$@"\n')
    altered.chmod(0o755)
    done = benchmark(tmp_path, {"2,3,15,19": CLASSIFIER}, "--modes", "infer", "--peers", peer, f"--marvin={altered}")
    assert done.returncode == 1
    assert_mentions(done.stdout, "differs from Marvin's")
    assert "Geometric mean" not in done.stdout


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize(("shape", "layers"), [((4, 1, 5, 5, 5), TOWERS), ((5, 3, 7), SEQUENCES)])
def test_each_way_of_pytorch_has_marvins_loss(tmp_path, monkeypatch, shape, layers):
    monkeypatch.syspath_prepend(ROOT)
    import torch

    from tools.benchmark import ours, torch_peer
    from tools.benchmark.net import Net

    (tmp_path / "net.json").write_text(json.dumps({"layers": layers}))
    net = Net(tmp_path / "net.json", shape, trains=True)
    files = ours.write_data(net, net.random_batch(), tmp_path, shape[0])
    plain = ours.write_net(net, tmp_path / "out.json", file_data=files, random=False)
    ours.run(BINARY, "train", plain, ours.write_weights(net, tmp_path / "w"), "--set=train.max_iter=1", "--device=cpu")
    expected = sum(float(row["loss"]) for row in Marvin(tmp_path, "half", "cpu").log("train"))

    weights = {name: torch.from_numpy(array).float() for name, array in net.random_weights().items()}
    batch = {name: torch.from_numpy(array) for name, array in net.random_batch().items()}
    batch = {name: array.float() if array.is_floating_point() else array.long() for name, array in batch.items()}
    operations = torch_peer.operations(trains=True)
    assert net.walk(operations, weights, batch).item() == pytest.approx(expected, rel=2e-3)
    operations["LSTM"] = torch_peer.cudnn_lstms(net, weights)
    assert net.walk(operations, weights, batch).item() == pytest.approx(expected, rel=2e-3)


def test_one_failure_leaves_the_other_results(tmp_path):
    too_wide = [memory_data("data", 2), convolution("data", "a", 2, 9)]
    cropped = [memory_data("data label", 2, size_crop=[7, 7]), *CLASSIFIER[1:]]
    done = benchmark(tmp_path, {"2,1,4,4:infer": too_wide, "3,3,15,19:batch1": cropped}, "--peers")
    assert done.returncode == 1
    failed, timed = json.loads((tmp_path / "out.json").read_text())
    assert_mentions(failed["runs"]["marvin"]["error"], "window")
    assert (timed["mode"], timed["shape"]) == ("batch1", [1, 3, 15, 19])
    assert timed["runs"]["marvin"]["ms"] > 0
    command = [sys.executable, "-m", "tools.benchmark.report", tmp_path / "out.json"]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout == done.stdout


def test_whole_commands_are_timed(tmp_path):
    layers = [memory_data("data label", 2, size_crop=[15, 19], mirror=True), *CLASSIFIER[1:]]
    (tmp_path / "net.json").write_text(json.dumps({"layers": layers}))
    command = [sys.executable, "-m", "tools.benchmark.commands", f"{tmp_path}/net.json=2,3,15,19", "--seconds=0.01"]
    embedded = tmp_path / "embedded"
    embedded.write_text(f'#!/bin/sh\nexec {shlex.quote(str(BUILD / "test/embedding"))} embedded "$@"\n')
    embedded.chmod(0o755)
    command += ["--device=cpu", f"--marvin={BINARY}", f"--embedded={embedded}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_mentions(done.stdout, "`train`", "DiskData", "--deterministic", "plan cache", "`extract`", "Net::", "`get`")


def test_a_layer_that_the_peers_lack_is_named(tmp_path):
    done = benchmark(tmp_path, {"2,3": [memory_data("data", 2), layer("Permute", "data", "turned")]})
    assert done.returncode == 1
    assert_mentions(done.stderr, "Permute", "turned")


def test_the_chart_shows_the_ratio_to_the_faster_peer(tmp_path):
    runs = {"marvin": {"ms": 2}, "torch": {"ms": 9}, "jax": {"ms": 5}}
    (tmp_path / "rows.json").write_text(json.dumps([{"name": "a<b", "mode": "train", "runs": runs}]))
    command = [sys.executable, "-m", "tools.benchmark.chart", tmp_path / "rows.json"]
    chart = ElementTree.fromstring(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert {"a<b", "2.50"} <= set(chart.itertext())
