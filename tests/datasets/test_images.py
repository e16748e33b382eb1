"""Pictures as people really have them."""

import io
import json
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from tbps.datasets import images
from tbps.datasets.images import load_image
from tests.datasets.files import lay_out


def test_images_load_as_they_look():
    grey = Image.linear_gradient("L").resize((8, 16))
    colour = Image.merge("RGB", (grey, grey.rotate(180), Image.new("L", grey.size, 9)))
    turned = Image.Exif()
    turned[0x0112] = 6
    for name, saved, options, expected in (
        ("grey.png", grey, {}, grey),
        ("palette.png", colour.quantize(), {}, colour),
        ("rgba.png", colour.convert("RGBA"), {}, colour),
        ("clear.png", Image.new("RGBA", grey.size), {}, Image.new("RGB", grey.size, "white")),
        ("cmyk.tif", colour.convert("CMYK"), {}, colour),
        ("deep.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        ("turned.png", colour.rotate(90, expand=True), {"exif": turned}, colour),
    ):
        saved.save(name, **options)
        np.testing.assert_array_equal(load_image(Path(name)), expected.convert("RGB"), err_msg=name)


def test_a_tag_that_a_camera_got_wrong_does_not_stop_an_image_from_turning():
    # The orientation, and a resolution that is text where it should be a number.
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72\0\0")
    Image.new("RGB", (16, 8)).save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert load_image(Path("a.jpg")).size == (8, 16)


def test_loading_leaves_alone_the_warning_filters_which_all_threads_share(monkeypatch):
    Image.new("RGB", (2, 2)).save("a.png")
    monkeypatch.setattr(images, "as_seen", lambda image: warnings.filters)
    assert load_image(Path("a.png")) is warnings.filters


def test_a_colour_profile_is_applied_unless_it_is_srgb_or_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")  # red is its green
    for profile, expected in ((srgb, (20, 170, 40)), (swapped, (170, 20, 40)), (b"junk", (20, 170, 40))):
        Image.new("RGB", (2, 2), (20, 170, 40)).save("a.png", icc_profile=profile)
        assert load_image(Path("a.png")).getpixel((0, 0)) == pytest.approx(expected, abs=int(profile is swapped))


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_float_tiff_has_its_greys(white):
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32) * white).save("a.tif")
    assert np.asarray(load_image(Path("a.tif")))[0, :, 0].tolist() == [0, 51, 255]


def test_index_names_what_it_cannot_read_and_counts_what_it_passes_over(tbps, trained):
    lay_out(
        {"._a.jpg": "", "phone.HEIC": "", "notes.txt": ""}, ["a.png", ".Trashes/1/gone.png", "@eaDir/a.png/thumb.png"]
    )
    Image.effect_noise((64, 64), 50).convert("RGB").save(whole := io.BytesIO(), "AVIF")
    header = whole.getvalue().index(b"mdat") + 4
    Path("set/damaged.avif").write_bytes(whole.getvalue()[:header].ljust(len(whole.getvalue()), b"\xff"))
    done = tbps("index", "set", model_path=trained("cmpm"), out="index")
    assert "damaged.avif" in done.err and "1 unreadable" in done.out
    for count in ("2 hidden or system folders", "1 hidden files", "1 .heic pictures", "1 files that are not pictures"):
        assert count in done.err
    names = {Path(match["path"]).name for match in json.loads(tbps("search", "index", "red", json=True).out)}
    assert names == {"a.png"}
