"""The README's first run, with the real binary."""

from support.commands import ROOT, spawn
from support.marks import on_each_device


@on_each_device
def test_lenet_learns_the_shipped_sample(tmp_path, device):
    arguments = ["models/lenet/net.json", "--device", device, "--set", f"train.path={tmp_path / 'lenet'}"]
    spawn("train", *arguments, "--seed", 1, folder=ROOT).succeeded()
    _, _, accuracy = spawn("test", *arguments, folder=ROOT).succeeded().mean_scores()
    assert accuracy >= 0.8
