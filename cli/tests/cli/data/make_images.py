#!/usr/bin/env python3
"""Write images/: files as cameras and editors save them, and the pixels `transformers` makes.

Needs transformers, torch and pillow.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from transformers import ConvNextImageProcessorPil
from transformers.image_utils import load_image

FOLDER = Path(__file__).parent / "images"
TURNED = Image.Exif()
TURNED[0x0112] = 6

# The file, its mode and size, how it is saved, and the processor's settings.
IMAGES: list[tuple[str, str, tuple[int, int], dict[str, Any], dict[str, Any]]] = [
    ("420.jpg", "RGB", (45, 27), {"subsampling": "4:2:0"}, {}),
    ("422.jpg", "RGB", (11, 9), {"subsampling": "4:2:2"}, {"do_resize": False}),
    ("progressive.jpg", "RGB", (21, 38), {"progressive": True, "subsampling": "4:4:4"}, {}),
    ("turned.jpg", "RGB", (33, 20), {"exif": TURNED}, {"resample": 2}),
    ("gray.jpg", "L", (19, 19), {}, {"resample": 1, "image_mean": 0.25}),
    ("cmyk.jpg", "CMYK", (17, 14), {}, {"do_normalize": False, "do_rescale": False}),
    ("alpha.png", "RGBA", (5, 7), {}, {"crop_pct": 0.7}),
    ("palette.png", "P", (14, 11), {"exif": TURNED}, {"size": {"shortest_edge": 7}}),
    ("tall.png", "L", (3, 400), {}, {"size": 2, "crop_pct": 1.0}),
]


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    settings: dict[str, dict[str, Any]] = {}
    pixels = {}
    for name, mode, (width, height), options, changes in IMAGES:
        noise = random.integers(256, size=(height, width, 4), dtype=np.uint8)
        image = Image.frombytes("CMYK" if mode == "CMYK" else "RGBA", (width, height), noise.data)
        image.convert("RGB" if mode == "P" else mode).convert(mode).save(FOLDER / name, **options)
        settings[name] = {"size": 10} | changes
        processor = ConvNextImageProcessorPil(**settings[name])
        values = processor(load_image(Image.open(FOLDER / name)))["pixel_values"]
        pixels[name] = np.ascontiguousarray(values, dtype=np.float32)
    (FOLDER / "settings.json").write_text(json.dumps(settings) + "\n")
    save_file(pixels, FOLDER / "pixels.safetensors")


if __name__ == "__main__":
    main()
