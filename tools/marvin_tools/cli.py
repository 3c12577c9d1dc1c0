"""The marvin-tools command. Each subcommand imports its own libraries, which take longer to load than most work."""

import argparse
import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from .files import Error, refuse_overwriting, replacing
from .tensors import Shape

IMAGENET = "0.485,0.456,0.406/0.229,0.224,0.225"

Add: TypeAlias = Callable[..., argparse.Action]  # A subcommand's add_argument.


def sizes(text: str) -> Shape:
    numbers = tuple(int(word) for word in text.split(","))
    if min(numbers) < 1:
        raise ValueError
    return numbers


def share(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ValueError
    return float(text)


def normalization(text: str) -> tuple[list[float], ...]:
    """Empty for none."""
    if text == "none":
        return ()
    parts = (IMAGENET if text == "imagenet" else text).split("/")
    mean, deviation = ([float(word) for word in part.split(",")] for part in parts)
    if min(deviation) <= 0 or not all(map(math.isfinite, mean + deviation)):
        raise ValueError
    return mean, deviation


def pack(a: Namespace) -> None:
    from .pack import DataSet, pack
    from .sources import read_source

    if len(a.size or ()) > 2:
        raise Error("--size is one number, or a height and a width")
    if a.test_labels and not a.test:
        raise Error("--test-labels needs --test")
    source = read_source(a.source, a.labels, a.channels)
    if not isinstance(source.items, list) and (a.size or a.grey):
        raise Error("--size and --grey are for image files; arrays are packed as they are")
    test = read_source(a.test, a.test_labels, a.channels) if a.test else a.hold_out
    size = a.size or (256,)
    inputs = [path for path in (a.source, a.labels, a.test, a.test_labels) if path]
    print(*pack(source, test, DataSet(a.folder), (1 if a.grey else 3, size[0], size[-1]), inputs), sep="\n")


def import_(a: Namespace) -> None:
    from .fine_tune import fine_tune
    from .onnx_graph import load
    from .onnx_import import Normalization, import_model
    from .pack import DataSet

    net_file, weight_file = a.folder / "net.json", a.folder / "weights.marvin"
    if a.train_all and not a.data:
        raise Error("--train-all needs --data")
    holds_pixels = a.data and DataSet(a.data).images("train").dtype == "uint8"
    if a.model.startswith("timm/") and not Path(a.model).exists():
        from .timm_models import download

        model, pixels = download(a.model.removeprefix("timm/"), a.shape)
    elif holds_pixels and a.normalize is None:
        raise Error("an ONNX file does not say how its pixels were scaled: give --normalize imagenet, MEAN/STD or none")
    else:
        model, pixels = load(Path(a.model)), None
    if a.normalize is not None:
        pixels = Normalization(*a.normalize) if a.normalize else None
    net = import_model(model, a.shape, pixels)
    if a.data:
        fine_tune(net, DataSet(a.data), a.folder / "tuned", a.train_all)
    net.save(net_file, weight_file)
    print(f"Wrote {net_file} and {weight_file}")
    for role, names in ("Input", net.inputs), ("Output", net.outputs):
        for name in names:
            print(f"{role}: {name} {list(net.shapes[name][1:])}", *["in 0..255"] * (role == "Input" and bool(pixels)))
    if a.data:
        print("Next:", shlex.join(["marvin", "train", str(net_file), str(weight_file)]))


def export(a: Namespace) -> None:
    from .onnx_export import export
    from .program import describe

    weights = [Path(name) for name in a.weights.split(",")]
    refuse_overwriting([a.output], [a.net, *weights])
    responses = a.responses.split(",") if a.responses else []
    model = export(describe(a.marvin, a.net, a.shape, "testing"), a.net, weights, responses)
    with replacing(a.output) as file:
        file.write(model.SerializeToString())
    print(f"Wrote {a.output}")
    for role, entries in ("Input", model.graph.input), ("Output", model.graph.output):
        for entry in entries:
            print(f"{role}: {entry.name} {[size.dim_value for size in entry.type.tensor_type.shape.dim[1:]]}")


def curves(a: Namespace) -> None:
    from .curves import curves

    curves(a.log, a.picture)


def filters(a: Namespace) -> None:
    from .grids import filters

    filters(a.weights, a.layer, a.bgr, a.picture)


def patches(a: Namespace) -> None:
    from .grids import patches

    patches(a.files, a.bgr, a.picture)


def diagram(a: Namespace) -> None:
    from .diagram import diagram
    from .program import describe

    diagram(describe(a.marvin, a.net, a.shape, "training"), a.picture)


def add_path(add: Add, name: str, meaning: str) -> None:
    add(name, type=Path, metavar=name.upper(), help=meaning)


def add_net(add: Add) -> None:
    add_path(add, "net", "a net file")
    add("--shape", action="append", default=[], metavar="RESPONSE=N,C,..", help="in place of its data files")
    add("--marvin", metavar="FILE", help="the program (default: from PATH, or ./marvin)")


def add_picture(add: Add) -> None:
    add_path(add, "picture", "a .png, .svg or .pdf file to write")


def add_grid(add: Add) -> None:
    add_picture(add)
    add("--bgr", action="store_true", help="the channels are blue, green and red")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="marvin-tools", description="Data, models and pictures for Marvin.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Namespace], None], summary: str) -> Add:
        own = commands.add_parser(run.__name__.strip("_"), help=summary, description=f"To {summary}.")
        own.set_defaults(run=run)
        return own.add_argument

    add = command(pack, "pack images or arrays into tensors")
    add_path(add, "source", "a folder of class subfolders, a .txt or .csv of PATH CLASS lines, IDX, .npy or .tensor")
    add_path(add, "folder", "gets {train,test}-{images,labels}.tensor and classes.txt")
    add("--labels", type=Path, metavar="FILE", help="an IDX, .npy or .tensor file of classes or label maps")
    add("--hold-out", type=share, default=0.2, metavar="SHARE", help="of each class, for testing (default: 0.2)")
    add("--test", type=Path, metavar="SOURCE", help="the test data, in place of a share")
    add("--test-labels", type=Path, metavar="FILE", help="as --labels, for --test")
    add("--size", type=sizes, metavar="H[,W]", help="that images are scaled and cropped to (default: 256)")
    add("--grey", action="store_true", help="one channel in place of red, green and blue")
    add("--channels", choices=("first", "last", "none"), help="an array's channel axis (default: one of at most 4)")

    add = command(import_, "turn an ONNX or timm model into a net")
    add("model", metavar="MODEL", help="an .onnx file, or timm/NAME")
    add_path(add, "folder", "gets net.json and weights.marvin")
    add("--data", type=Path, metavar="FOLDER", help="from pack: makes a net that fine-tunes a new head on it")
    add("--train-all", action="store_true", help="fine-tune every layer, not the head alone")
    add("--normalize", type=normalization, metavar="imagenet|MEAN/STD|none", help="makes the net take 0..255")
    add("--shape", type=sizes, metavar="N,C,..", help="of the input, in place of the model's")

    add = command(export, "write a net as ONNX")
    add_net(add)
    add("weights", metavar="WEIGHTS", help=".marvin files, with commas between them")
    add_path(add, "output", "an .onnx file to write")
    add("--responses", metavar="NAME[,..]", help="the outputs (default: the last response)")

    add = command(curves, "plot loss and accuracy")
    add_path(add, "log", "the PATH_log.csv that train writes")
    add_picture(add)

    add = command(filters, "draw a layer's filters")
    add_path(add, "weights", "a .marvin file")
    add("--layer", metavar="NAME", help="default: the first convolution")
    add_grid(add)

    add = command(patches, "draw the patches that activate found")
    add("files", type=Path, nargs="+", metavar="FILE", help="the .tensor files that it wrote")
    add_grid(add)

    add = command(diagram, "draw a net")
    add_net(add)
    add_picture(add)
    return top


def main(words: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(words)
    try:
        arguments.run(arguments)
    except (Error, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print("error:", cause, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
