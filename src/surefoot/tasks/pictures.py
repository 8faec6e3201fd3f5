"""Tensors as pictures for the report."""

import base64
import io

from PIL import Image
from torch import Tensor

from surefoot.core.exhibits import Picture

FOOLED_TITLE = "The unknowns that fooled it most"


def to_pillow(image: Tensor) -> Image.Image:
    """Convert (channels, height, width) floats, rescaled if they exceed [0, 1]. A volume gives its middle slice."""
    while image.dim() > 3:
        image = image[:, image.shape[1] // 2]
    image = image.detach().float().cpu() if len(image) == 3 else image[:1].detach().float().cpu().expand(3, -1, -1)
    low, high = min(0.0, image.min().item()), max(1.0, image.max().item())
    return Image.fromarray(((image - low) * (255 / (high - low))).round().byte().permute(1, 2, 0).numpy())


def picture(image: Tensor | Image.Image, caption: str, longest_side: int = 224) -> Picture:
    """Return the image as a captioned picture for the report, scaled down to at most this size."""
    drawn = to_pillow(image) if isinstance(image, Tensor) else image.copy()
    drawn.thumbnail((longest_side, longest_side))
    kind = "png" if max(drawn.size) <= 96 else "jpeg"
    drawn.save(buffer := io.BytesIO(), kind, quality=88)
    return Picture(data_uri(kind, buffer.getvalue()), caption)


def data_uri(kind: str, content: bytes) -> str:
    """Return an image file's content as a data: URI. `kind` is its format, such as "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
