"""Fill a page's template, which escapes all text."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from vidllm.artifacts.atomic import require_replaceable, write_text

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("vidllm.report"), autoescape=True, trim_blocks=True)


def require_own_page(file: Path, name: str) -> None:
    """Raise a `VidllmError` if a file exists and is not such a page."""
    require_replaceable(file, f"<title>vidllm {name}</title>", f"a {name}")


def write_page(file: Path, name: str, **values: Any) -> Path:
    """Write the page with this name, and return its path."""
    write_text(file, _TEMPLATES.get_template(f"{name}.html").render(values))
    return file


def thumbnail(frame: np.ndarray, edge: int) -> str:
    """Return a frame as the URL of a JPEG, scaled down to at most `edge` pixels."""
    picture = Image.fromarray(frame)
    picture.thumbnail((edge, edge))
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
