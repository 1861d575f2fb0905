"""Loads an image from the path, URL or base64 in a record, within the user's limits, and decodes it."""

import base64
import binascii
import hashlib
import io
import os
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from megatron_ext.data.config import ImageRules
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError, one_line

INSTALL = "Install the images extra, in megatron-eagle's folder: pip install '.[images]'."
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""The formats that we accept. Pillow knows more, but runs an external program for some of those."""
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
"""The first base64 characters of a PNG, a JPEG, a GIF and a WebP."""
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*):(?=//)|(data):", re.IGNORECASE)
_FETCH_S = 30
_MOST_REDIRECTS = 5
_MOST_REMEMBERED = 4096


class Facts(NamedTuple):
    """An image's digest and size, which are known once it has been decoded."""

    digest: str
    """The SHA-256 of the image's file."""
    size: tuple[int, int]
    """The image's width and height, after its EXIF rotation."""


_known: dict[tuple[int, int], Facts] = {}
"""A cache of `Facts`. Its key is the hash and the length of a `data:` URL, so that it keeps no image in memory."""


def inlined(reference: str | bytes, folder: Path | None, rules: ImageRules) -> str:
    """Checks that the image decodes, and returns it as a `data:` URL. `folder` is the data file's folder."""
    name, data = _bytes_of(reference, folder, rules)
    try:
        url = data_url(data)
        width, height = _opened(data).size
        if width * height > rules.max_pixels:
            raise BadRecord(f"has {width} x {height} pixels, more than data.max_image_pixels={rules.max_pixels}")
        facts_of(url)
    except BadRecord as error:
        raise BadRecord(f"{name} {error}") from error
    return url


def data_url(data: bytes) -> str:
    return f"data:{_opened(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def bytes_in(url: str) -> bytes:
    """Returns the image bytes in a URL that `data_url` made."""
    return base64.b64decode(url.partition(",")[2])


def facts_of(url: str) -> Facts:
    key = hash(url), len(url)
    if (facts := _known.get(key)) is None:
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        data = bytes_in(url)
        facts = _known[key] = Facts(hashlib.sha256(data).hexdigest(), decoded(data).size)
    return facts


def decoded(data: bytes) -> Any:
    """Returns a Pillow image as vLLM gives it to the processor: upright, in RGB, and white where it was transparent."""
    image, pillow = _opened(data), _pillow()
    try:
        image.load()
        with suppress(Exception):  # vLLM also leaves an image unrotated if Pillow fails on its EXIF tags.
            image = pillow.ImageOps.exif_transpose(image)
        if image.mode == "RGB" or not image.has_transparency_data:
            return image.convert("RGB")
        image, white = image.convert("RGBA"), pillow.Image.new("RGB", image.size, "white")
        white.paste(image, mask=image.getchannel("A"))
        return white
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders can raise any kind of error.
        raise BadRecord(f"is damaged ({one_line(error)})") from error


def is_path(reference: str | bytes) -> bool:
    return isinstance(reference, str) and _scheme(reference) in ("", "file") and not reference.startswith(_BARE_BASE64)


def find_file(reference: str, folder: Path | None, rules: ImageRules) -> Path:
    """Finds an image file. A relative path is tried in the data file's folder, then in each of `data.image_folders`.

    Links are resolved first, and no error reveals whether a file outside those folders exists.
    """
    name = f"the image {reference[:200]!r}"
    try:
        roots = [root.resolve() for root in (*([folder] if folder else []), *rules.folders)]
        given = unquote(urlsplit(reference).path) if _scheme(reference) else reference
        places = [Path(os.path.realpath(root / given)) for root in roots]
        allowed = [place for place in places if any(map(place.is_relative_to, roots))]
        found = next(filter(_is_file_without_links, allowed), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadRecord(f"{name} can't be looked for ({one_line(error)[:200]})") from error
    if found:
        return found
    if not allowed:
        raise BadRecord(
            f"{name} is outside the data file's folder; to allow that, name its folder in data.image_folders"
        )
    tried = " or ".join(dict.fromkeys(str(place.parent) for place in allowed))
    raise BadRecord(f"{name} is missing from {tried[:400]}; data.image_folders can name where to look")


def _is_file_without_links(path: Path) -> bool:
    """Returns whether the path is a file with no symbolic link along it.

    `realpath` gives up at a link that loops, and leaves the later links unresolved, so they could lead anywhere.
    """
    return not any(map(Path.is_symlink, [path, *path.parents])) and path.is_file()


def _scheme(reference: str) -> str:
    found = _SCHEME.match(reference[:64])
    return (found[1] or found[2]).lower() if found else ""


def _bytes_of(reference: str | bytes, folder: Path | None, rules: ImageRules) -> tuple[str, bytes]:
    """Returns a name for the image, for use in error messages, and its bytes."""
    if isinstance(reference, bytes):
        name, data = "an image", reference
    elif is_path(reference):
        name, path = f"the image {reference[:200]!r}", find_file(reference, folder, rules)
        try:
            _require_small(name, path.stat().st_size, rules)
            data = path.read_bytes()
        except OSError as error:
            raise BadRecord(f"{name} can't be read ({error.strerror})") from error
    elif _scheme(reference) in ("http", "https"):
        return _fetched(reference, rules)
    elif _scheme(reference) in ("data", ""):
        name, data = "an image", _from_base64(reference, rules)
    else:
        raise BadRecord(f"an image's address begins with {_scheme(reference)}:, and not with data:, file: or https:")
    _require_small(name, len(data), rules)
    return name, data


def _from_base64(text: str, rules: ImageRules) -> bytes:
    if _scheme(text):
        header, _, text = text.partition(",")
        if kind := re.match(r"data:(audio|video)/", header, re.IGNORECASE):
            raise BadRecord(f"it has {kind[1].lower()}, and only text and images can be trained on")
        if not header.lower().endswith(";base64"):
            raise BadRecord("an image's data: URL is not in base64")
    text = "".join(text.split())
    _require_small("an image", len(text.rstrip("=")) * 3 // 4, rules)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError) as error:
        raise BadRecord(f"an image's base64 is damaged ({one_line(error)})") from error


def _fetched(address: str, rules: ImageRules) -> tuple[str, bytes]:
    """Downloads an image, and returns a name for it and its bytes.

    The host of each redirect must be allowed too. No message includes the URL's query or password, which may be secret.
    """
    import httpx

    def require_allowed(url: httpx.URL) -> None:
        if url.host not in rules.hosts and "*" not in rules.hosts:
            raise BadRecord(
                f"an image is at {url.host[:200]}; to allow fetching it, name that host in data.image_hosts"
            )

    name, data, deadline = "an image", bytearray(), time.monotonic() + _FETCH_S
    try:
        url = httpx.URL(address)
        require_allowed(url)
        name = f"the image at {url.host}{url.path[:200]}"
        options: dict[str, Any] = {"follow_redirects": True, "max_redirects": _MOST_REDIRECTS, "timeout": _FETCH_S}
        options["event_hooks"] = {"request": [lambda request: require_allowed(request.url)]}
        options["trust_env"] = url.host not in ("127.0.0.1", "localhost", "::1")
        plain = {"Accept-Encoding": "identity"}  # A compressed body could unpack to any size.
        with httpx.Client(**options) as client, client.stream("GET", url, headers=plain) as response:
            if not response.is_success:
                raise BadRecord(f"{name} can't be fetched (HTTP {response.status_code})")
            for chunk in response.iter_raw():
                data += chunk
                _require_small(name, len(data), rules)
                if time.monotonic() > deadline:
                    raise BadRecord(f"{name} can't be fetched within {_FETCH_S} s")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise BadRecord(f"{name} can't be fetched ({type(error).__name__})") from None
    return name, bytes(data)


def _require_small(name: str, size: int, rules: ImageRules) -> None:
    if size > rules.max_bytes:
        raise BadRecord(f"{name} has more bytes than data.max_image_bytes={rules.max_bytes}")


def _opened(data: bytes) -> Any:
    """Opens an image with Pillow, which reads only its header."""
    pillow = _pillow().Image
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            return pillow.open(io.BytesIO(data), formats=_FORMATS)
    except pillow.DecompressionBombError as error:
        raise BadRecord("has more pixels than data.max_image_pixels can allow") from error
    except Exception as error:  # Pillow's header parsers can raise any kind of error.
        raise BadRecord(f"is damaged, or is none of {', '.join(_FORMATS)}") from error


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError as error:
        raise UserError(f"The data has images, and Pillow is missing. {INSTALL}") from error
    return PIL
