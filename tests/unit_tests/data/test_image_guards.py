"""One bad image costs one record, a record's images have a bound, and no arrangement of links leaves the folder."""

import io
import itertools
import random
import struct
from contextlib import suppress

import pytest
from PIL import Image, ImageOps

from megatron_ext.data.config import DataConfig, ImageRules, Source
from megatron_ext.data.reading.image_files import decoded, find_file, inlined
from megatron_ext.data.reading.prompts import read_conversations
from megatron_ext.data.reading.records import BadRecord
from megatron_ext.errors import UserError
from tests.support.harbour import call, parsed
from tests.support.targets import write_lines
from tests.support.vision import asking, chat_of, picture, save_vision_target


def turned_jpeg(*tag):
    """Its EXIF says to turn it, and has one more tag: a number, a type, a count and four bytes."""
    entries = sorted([(0x0112, 3, 1, struct.pack("<HH", 6, 0)), tag])
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return picture(0, (40, 20), kind="JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + table + bytes(4))


@pytest.mark.parametrize(
    "tag",
    [
        (0x011A, 2, 3, b"72"),
        (0x0128, 4, 1, struct.pack("<I", 70000)),
        (0x0128, 2, 2, b"2"),
        (0x0131, 11, 1, struct.pack("<f", 1.5)),
    ],
)
def test_an_image_with_a_mistyped_exif_tag_is_read_as_vllm_serves_it(tag):
    served = Image.open(io.BytesIO(turned_jpeg(*tag)))
    with suppress(Exception):
        served = ImageOps.exif_transpose(served)
    found = decoded(turned_jpeg(*tag))
    assert (found.size, found.tobytes()) == (served.size, served.tobytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_image_is_read_or_refused_but_never_raises_anything_else(kind):
    draw, refused, exif = random.Random(0), 0, Image.Exif()
    exif.update({0x0112: 6, 0x0128: 2, 0x0131: "camera"})
    whole = picture(0, (8, 8), kind=kind, exif=exif)
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(3):
            data[draw.randrange(min(len(data), 200))] = draw.choice([0, 1, 2, 4, 11, 255])
        try:
            inlined(bytes(data), None, ImageRules(max_pixels=10_000))
        except BadRecord:
            refused += 1
    assert refused


def test_no_arrangement_of_links_reaches_a_file_outside_the_folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "inner").mkdir()
    for place in (tmp_path, folder):
        (place / "a.png").write_text(place.name)
    links = {"loop": "loop", "up": "..", "out.png": "../a.png", "in.png": "a.png", "gone": "nowhere"}
    links |= {"twice.png": "loop/../out.png", "thrice.png": "loop/../twice.png", "around": "loop/../up"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    found, steps = {}, [*links, "..", "inner", "data", "a.png"]
    for path in ("/".join(parts) for length in (1, 2, 3, 4) for parts in itertools.product(steps, repeat=length)):
        if path.endswith(".png") and ".png/" not in path:
            with suppress(BadRecord):
                found[path] = find_file(path, folder, ImageRules()).read_text()
    assert set(found.values()) == {"data"}
    assert found.keys() >= {"a.png", "in.png", "inner/../a.png", "up/data/in.png"}


def test_a_records_images_have_a_bound_in_pixels_that_names_the_record(tmp_path):
    def read(pages, **data):
        path = write_lines(tmp_path / "a.jsonl", [{"messages": [asking(*pages, "what?")]}])
        return list(read_conversations([Source(str(path))], DataConfig(**data), bool))

    with pytest.raises(UserError, match=r"a\.jsonl, line 1: .*data\.max_record_pixels=100000000"):
        read([picture(0, (4000, 4000), mode="L")] * 8)
    small = [picture(0, (40, 30))] * 8
    assert read(small, max_record_pixels=9600, max_image_pixels=1200)
    assert read(small[:1], max_record_pixels=1)  # One image may be as big as data.max_image_pixels allows.
    with pytest.raises(UserError, match=r"data\.max_record_pixels=9599"):
        read(small, max_record_pixels=9599, max_image_pixels=1200)


def test_a_requests_own_settings_for_images_must_be_the_runs(tmp_path):
    target, limits = save_vision_target(tmp_path, "qwen3_vl"), {"size": {"shortest_edge": 64, "longest_edge": 256}}
    usual, limited = chat_of(target), chat_of(target, processor_args=limits)

    def image_tokens(chat, **settings):
        (row,) = chat.encode(parsed(call(messages=[asking(picture(0), "what?")], **settings))).examples
        return row.images[0].length

    assert image_tokens(limited, mm_processor_kwargs=limits) < image_tokens(usual)
    with pytest.raises(BadRecord, match=r"mm_processor_kwargs set size.*data\.processor_args"):
        image_tokens(usual, mm_processor_kwargs=limits)
    for name, value in [("media_io_kwargs", {"image": {"rgba_background_color": [0, 0, 0]}}), ("max_dynamic_patch", 2)]:
        with pytest.raises(BadRecord, match=name):
            image_tokens(usual, **{name: value})
