"""Whole published nets, imported, against PyTorch. timm's weights are downloaded.

MARVIN_TEST_PHOTO names a photo for them to classify, in place of a drawn one.
"""

import os

import numpy as np
import pytest
from support.commands import gpu_count
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions
from support.tools import Tools, needing

gpu_count()  # Loads the cuDNN that the build chose, before PyTorch can bring its own under the same name.
needing("torch", "torchvision", "timm", "onnxscript", "tqdm")
import timm  # noqa: E402
import torch  # noqa: E402
import torchvision  # noqa: E402
from PIL import Image  # noqa: E402


def photo():
    path = os.environ.get("MARVIN_TEST_PHOTO")
    return (Image.open(path) if path else Image.effect_mandelbrot((300, 260), (-2, -1, 1, 1), 40)).convert("RGB")


def compare(marvin, folder, x, expected):
    marvin.write("x.npy", x)
    marvin.run("extract", folder / "net.json", folder / "weights.marvin", "logits", "y.npy", "--input", "data=x.npy")
    found = marvin.read("y.npy")
    print(f"relative error: {np.linalg.norm(found - expected) / np.linalg.norm(expected):.2g}")
    assert_close(found, expected, TOLERANCE[marvin.precision])
    return found


@pytest.fixture(scope="module", params=["resnet18.a1_in1k", "resnet50.a1_in1k"])
def pretrained(request, tmp_path_factory):
    tools = Tools(tmp_path_factory.mktemp("timm"))
    tools.run("import", f"timm/{request.param}", ".")
    model = timm.create_model(request.param, pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model)
    pixels = timm.data.create_transform(**settings, normalize=False)(photo())[None].numpy()
    with torch.no_grad():
        return tools.folder, pixels, model(timm.data.create_transform(**settings)(photo())[None]).numpy()


@in_precisions("float", "half")
def test_a_pretrained_net_gives_the_same_top_five(marvin, pretrained):
    folder, pixels, expected = pretrained
    found = compare(marvin, folder, pixels, expected)
    print("top five:", np.argsort(-expected[0])[:5])
    assert np.array_equal(np.argsort(-found[0])[:5], np.argsort(-expected[0])[:5])


def with_random_statistics(model, shape):
    """Near those of real responses. Arbitrary ones would let the input fade, and leave only the biases to compare."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.2)
    model.train()(torch.randn(4, *shape))
    for norm in norms:
        norm.running_mean += 0.1 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.9, 1.3)
    return model.eval()


@pytest.mark.parametrize(
    "exporter", [{}, {"dynamo": False, "do_constant_folding": False}], ids=["default", "torchscript"]
)
@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "densenet121", "r3d_18"])
def test_a_torchvision_net_matches(tools, marvin, name, exporter):
    torch.manual_seed(0)
    shape = (3, 8, 56, 56) if name == "r3d_18" else (3, 224, 224)
    with torch.no_grad():
        model = with_random_statistics(torchvision.models.get_model(name), shape)
        x = torch.randn(2, *shape)
        expected = model(x).numpy()
    torch.onnx.export(model, (x[:1],), tools.folder / "model.onnx", output_names=["logits"], verbose=False, **exporter)
    tools.run("import", "model.onnx", ".")
    found = compare(marvin, tools.folder, x.numpy(), expected)
    # What the items share could hide a net that ignores its input.
    assert_close(found[0] - found[1], expected[0] - expected[1], 10 * TOLERANCE["float"])
