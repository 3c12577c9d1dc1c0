"""The nets of models/ have the sizes of the designs that they are named for."""

import re

import pytest
from support.commands import ROOT, call

IMAGE = "data=2,3,224,224"
FASHION = "data=2,1,28,28"

# The counts are those of Marvin's published nets and of torchvision's, where either has the net.
MODELS = {
    "lenet": (431_080, FASHION),
    "siamese": (431_102, "data_p=2,1,28,28", "data_q=2,1,28,28"),
    "autoencoder": (311_419, FASHION),
    "alexnet": (60_965_224, "data=2,3,227,227"),
    "vgg16": (138_357_544, IMAGE),
    "vgg19": (143_667_240, IMAGE),
    "googlenet": (13_378_280, IMAGE),
    "fcn8s": (134_271_436, "data=2,3,480,640", "label=2,1,480,640"),
    "shapenets3d": (921_736, "data=2,1,30,30,30"),
    "resnet18": (11_689_512, IMAGE),
    "resnet50": (25_557_032, IMAGE),
    "mobilenet": (3_504_872, IMAGE),
    "unet3d": (5_601_187, "data=2,1,32,32,32", "label=2,1,32,32,32"),
    "fashion_resnet": (1_848_778, FASHION),
    "char_lstm": (83_996, "data=8,2,28", "continues=8,2,1", "label=8,2,1"),
}


def test_every_model_is_listed_and_described():
    assert {net.parent.name for net in ROOT.glob("models/*/net.json")} == set(MODELS)
    assert {page.parent.name for page in ROOT.glob("models/*/README.md")} == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_model_loads_with_its_parameter_count(name):
    count, *shapes = MODELS[name]
    result = call("info", f"models/{name}/net.json", *(f"--shape={shape}" for shape in shapes)).succeeded()
    assert re.findall(r"parameters: (\d+)", result.out) == [str(count)]
    assert "warning" not in result.err
