#!/usr/bin/env python3
"""Converts Fashion-MNIST to uint8 .tensor files. Needs only the standard library."""

import argparse
import gzip
import hashlib
import http.client
import math
import struct
import sys
import urllib.request
import zlib
from pathlib import Path

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
PUBLISHER = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
UINT8_TYPE_ID = 3

# Of the unpacked files, since Debian compresses them anew.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def read_idx(source: str, name: str) -> bytes:
    """Returns the values of one checked IDX file from a folder or URL."""
    base = source.rstrip("/") if "://" in source else Path(source).resolve().as_uri()
    url = f"{base}/{name}.gz"
    print(f"Reading {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = gzip.decompress(response.read())
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        sys.exit(f"cannot read {url}: {error}")
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        sys.exit(f"{url} is not the published file: its checksum differs")
    rank = content[3]
    return content[4 + 4 * rank :]


def write_tensor(path: Path, values: bytes, item_shape: tuple[int, ...], limit: int | None) -> None:
    """Writes the first `limit` items, or all, as one nameless record."""
    item_size = math.prod(item_shape)
    if limit is not None:
        values = values[: limit * item_size]
    shape = (len(values) // item_size, *item_shape)
    header = struct.pack(f"<BIii{len(shape)}i", UINT8_TYPE_ID, 1, 0, len(shape), *shape)
    partial = path.with_suffix(".partial")
    partial.write_bytes(header + values)
    partial.replace(path)


def item_count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write {train,test}-{images,labels}.tensor")
    parser.add_argument(
        "--source",
        default=str(DEBIAN) if DEBIAN.is_dir() else PUBLISHER,
        help="folder or URL of the four .gz files (default: Debian's dataset-fashion-mnist, else the publisher)",
    )
    parser.add_argument("--train", type=item_count, metavar="N", help="keep only the first N training images")
    parser.add_argument("--test", type=item_count, metavar="N", help="keep only the first N test images")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for split, prefix, limit in (("train", "train", arguments.train), ("test", "t10k", arguments.test)):
        for kind, suffix, item_shape in (("images", "idx3", (1, 28, 28)), ("labels", "idx1", (1, 1, 1))):
            values = read_idx(arguments.source, f"{prefix}-{kind}-{suffix}-ubyte")
            write_tensor(arguments.folder / f"{split}-{kind}.tensor", values, item_shape, limit)


if __name__ == "__main__":
    main()
