"""Pretrained models from timm, by way of ONNX."""

import logging
import warnings

import onnx

from .files import Error
from .onnx_import import Normalization
from .tensors import Shape


def download(name: str, shape: Shape | None) -> tuple[onnx.ModelProto, Normalization]:
    try:
        import onnxscript  # noqa: F401  PyTorch's exporter needs it.
        import timm
        import torch
    except ImportError as error:
        raise Error(
            f"timm's models need the package's timm extra, as in pip install './tools[timm]': {error}"
        ) from error
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except RuntimeError as error:
        raise Error(f"timm cannot load {name!r}: {error}") from error
    settings = timm.data.resolve_model_data_config(model)
    example = torch.zeros(1, *(shape[1:] if shape else settings["input_size"]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        # Optimising would fold away the BatchNormalization layers, which fine-tuning needs.
        exported = torch.onnx.export(model, (example,), output_names=["logits"], optimize=False, verbose=False)
    assert exported is not None
    return exported.model_proto, Normalization(settings["mean"], settings["std"])
