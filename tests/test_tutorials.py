"""The tools as a new user meets them: installed outside the checkout, and driven by the text of docs/tutorials.md."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.commands import BINARY, ROOT, Result
from support.files import read_array
from support.tools import needing

needing("matplotlib", "onnx", "onnxruntime", "PIL", "tqdm")
from PIL import Image  # noqa: E402
from support.onnx_models import write_classifier  # noqa: E402

PRETRAINED = "timm/resnet18.a1_in1k"


def run(*command, folder=None, **environment):
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr).succeeded()


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a user who has installed a wheel built from a git URL."""
    pytest.importorskip("setuptools", minversion="77", reason="the package needs a later setuptools")
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "tools", folder / "origin/tools", ignore=shutil.ignore_patterns("__pycache__", "build"))
    for command in ["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@a", "commit", "-m", "a"]:
        run("git", *command, folder=folder / "origin")
    pip("wheel", f"git+{(folder / 'origin').as_uri()}#subdirectory=tools", "--wheel-dir", folder)
    pip("install", *folder.glob("*.whl"), "--target", folder / "site")
    (folder / "site/bin/marvin").symlink_to(BINARY)
    path = [folder / "site/bin", os.path.dirname(sys.executable), os.environ["PATH"]]
    libraries = [folder / "site", *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PATH": ":".join(map(str, path)), "PYTHONPATH": ":".join(map(str, libraries))}


def blocks(heading):
    [section] = [part for part in (ROOT / "docs/tutorials.md").read_text().split("\n## ") if part.startswith(heading)]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def test_the_installed_package_is_typed_and_has_the_programs_version(installed, tmp_path):
    code = "import marvin_tools as m, importlib.metadata as d; print(m.__path__[0], d.version('marvin-tools'))"
    place, version = run(sys.executable, "-c", code, folder=tmp_path, **installed).out.split()
    assert place.startswith(installed["PYTHONPATH"].split(":")[0])
    assert os.path.exists(f"{place}/py.typed")
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


@pytest.mark.parametrize("model", [PRETRAINED, "small.onnx --normalize imagenet"], ids=["as written", "small"])
def test_the_tutorial_for_photos(installed, tmp_path, model):
    """The photos are sandals, trousers and shirts from the sample of Fashion-MNIST, each kind in its own tint."""
    if model == PRETRAINED:
        needing("timm", "onnxscript")
    images, labels = (read_array(ROOT / f"models/lenet/sample/test-{kind}.tensor") for kind in ("images", "labels"))
    for name, label, tint in ("sandal", 5, (1, 0.5, 0.5)), ("trouser", 1, (0.5, 1, 0.5)), ("shirt", 6, (0.5, 0.5, 1)):
        for i, image in enumerate(images[labels.ravel() == label][:6]):
            path = tmp_path / (f"photos/{name}/{i}.jpg" if i else f"more/{name}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8((64 + 0.75 * image[0, :, :, None]) * tint)).save(path)
    write_classifier(tmp_path / "small.onnx", 224, 16)
    main, further = blocks("From photos")
    assert len(main.splitlines()) <= 6
    assert PRETRAINED in main
    result = run("bash", "-ec", main.replace(PRETRAINED, model) + further, folder=tmp_path, **installed)
    assert result.mean_scores()[::2] == (3, 1)
    assert np.load(tmp_path / "features.npy").shape == (3, 512 if model == PRETRAINED else 16)
    classes = (tmp_path / "data/classes.txt").read_text().split()
    found = [f"more/{classes[best]}.jpg" for best in np.load(tmp_path / "prob.npy").argmax(axis=1)]
    assert found == (tmp_path / "new/test-files.txt").read_text().split()
    assert Image.open(tmp_path / "curves.png").format == "PNG"


def test_the_tutorial_for_volumes(installed, tmp_path):
    result = run("bash", "-ec", "".join(blocks("From a 3D")), folder=tmp_path, **installed)
    items, _, accuracy = result.mean_scores()
    assert (items, accuracy > 0.9) == (40, True)
    assert np.load(tmp_path / "features.npy").shape == (40, 16, 1, 1, 1)
