"""JPEG bytes to ImageNet labels: decodes on the CPU, and has the farm's ResNet-50 do the rest."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from farm import BadInput, FarmClient

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
MAX_PIXELS = 100_000_000


class Classify:
    def __init__(self):
        self.client = FarmClient()
        self.labels = json.loads(Path(__file__).with_name("labels.json").read_text(encoding="utf-8"))

    def __call__(self, image: bytes):
        logits = self.client.infer(decode(image), "resnet50")
        scores = np.exp(logits - logits.max())
        best = np.argsort(-scores)[:5]
        return {"labels": [self.labels[index] for index in best], "scores": scores[best] / scores.sum()}


def decode(data):
    """The middle of the picture, upright, as the model was trained to see it."""
    try:
        picture = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
        if picture.width * picture.height > MAX_PIXELS:
            raise BadInput(f"image: it has more than {MAX_PIXELS:,} pixels; scale it down")
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        picture = picture.convert("RGB")
    except Image.UnidentifiedImageError:
        raise BadInput("image: not a JPEG, PNG or WebP file") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise BadInput(f"image: not a whole JPEG, PNG or WebP file ({error})") from None
    picture = ImageOps.fit(picture, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    return ((np.asarray(picture, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)
