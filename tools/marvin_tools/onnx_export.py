"""The walk over a net that turns it into an ONNX model."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import onnx

from . import tensors
from .files import Error
from .nets import Response
from .onnx_layers import LAYERS, Site
from .onnx_writer import Writer
from .program import Use
from .tensors import Array


def needed_for(responses: list[str], uses: list[Use]) -> list[Use]:
    wanted, needed = set(responses), []
    for use in reversed(uses):
        read = {place: output for place, output in use.outputs.items() if output.name in wanted}
        if read:
            wanted = wanted - {output.name for output in read.values()} | set(use.inputs)
            needed.append(use if use.inputs else replace(use, outputs=read))
    if wanted:
        raise Error(f"the net has no response {min(wanted)!r} in testing")
    return needed[::-1]


class Weights:
    """Matches records as the program does: by name and size, the last file first, and namesakes in their order."""

    def __init__(self, paths: list[Path], uses: list[Use]) -> None:
        self.files = [defaultdict[str, list[Array]](list) for _ in paths]
        for by_name, path in zip(self.files, reversed(paths), strict=True):
            for name, array in tensors.read_records(path):
                by_name[name].append(array)
        self.namesakes = defaultdict[tuple[str, str], set[int]](set)
        for use in uses:
            self.namesakes[use.kind, use.name].add(use.index)

    def of(self, use: Use) -> dict[str, Array]:
        owners, found = sorted(self.namesakes[use.kind, use.name]), {}
        for suffix, shape in use.parameters.items():
            candidates = []
            for records in (by_name[f"{use.name}.{suffix}"] for by_name in self.files):
                candidates += [records[owners.index(use.index)]] if len(records) == len(owners) else []
                candidates += reversed(records)
            if fitting := [array for array in candidates if array.size == math.prod(shape)]:
                found[suffix] = fitting[0]
            elif not suffix.startswith("running_"):
                raise Error(f"no weight file has its {suffix} of {list(shape)}")
        return found


def export(uses: list[Use], net_file: Path, weight_files: list[Path], responses: list[str]) -> onnx.ModelProto:
    """Without `responses`, the output is the last one."""
    responses = list(dict.fromkeys(responses)) or [out.name for use in uses for out in use.outputs.values()][-1:]
    weights, needed = Weights(weight_files, uses), needed_for(responses, uses)
    if lacking := [f"{use.kind} ({use.name!r})" for use in needed if use.kind not in LAYERS]:
        raise Error(f"there is no export for these layers: {', '.join(lacking)}")
    writer = Writer([*responses, *(out.name for use in needed if not use.inputs for out in use.outputs.values())])
    values: dict[str, Response] = {}
    for use in needed:
        writer.stem = use.name
        try:
            made = LAYERS[use.kind](Site(use, writer, [values[n] for n in use.inputs], weights.of(use), net_file))
        except Error as error:
            raise Error(f"{use.kind} layer {use.name!r}: {error}") from error
        for output, name in zip(use.outputs.values(), made if isinstance(made, list) else [made], strict=True):
            values[output.name] = Response(name, output.shape)
    for name in responses:
        writer.output(values[name].name, Response(name, values[name].shape))
    return writer.model
