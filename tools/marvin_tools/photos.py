"""Image files as 8-bit planes of one size, upright and in the colours that a viewer shows."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from .tensors import Shape

SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper grey at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not within 0..{white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def opaque(image: Image.Image) -> Image.Image:
    """What is transparent shows white."""
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@dataclass(frozen=True)
class Decoder:
    shape: Shape  # Channels, height and width.

    def __call__(self, path: Path) -> bytes | str:
        """The planes, scaled to cover the size and cropped to it centrally, or else what is wrong with the file."""
        channels, height, width = self.shape
        image: Image.Image
        try:
            # Given a path, Pillow maps an uncompressed TIFF file, and scrambles one that lies on its side.
            with path.open("rb") as file, Image.open(file) as image:
                # JPEG can skip detail that scaling would drop. Twice the size leaves the result all but unchanged.
                image.draft(None, (2 * max(height, width),) * 2)
                ImageOps.exif_transpose(image, in_place=True)
                plain = opaque(in_eight_bits(image)).convert("RGB" if channels == 3 else "L")
        except UnidentifiedImageError:
            return f"{path}: it is in no image format that Pillow knows"
        except Exception as error:  # Pillow's decoders raise many types.
            return f"{path}: {getattr(error, 'strerror', None) or error}"
        return b"".join(plane.tobytes() for plane in ImageOps.fit(plain, (width, height)).split())
