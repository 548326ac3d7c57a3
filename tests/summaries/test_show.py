import base64
import io
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from PIL import Image

from objds import Reader
from objds.errors import ConfigError
from objds.schema import NUMBER_TYPES, DataAttribute
from tests.support.command import objds
from tests.support.looking import encoded, saved

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()
        self.handle_data, self.handle_endtag = self.builder.data, self.builder.end

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.builder.end(tag)


def parsed(html):
    (tree := Tree()).feed(html)
    return tree.builder.close()


def text(element):
    return "".join(element.itertext())


def pixels(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image.get("src").partition(",")[2]))))


def test_each_card_has_its_own_rows_picture_and_class(location, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (200, 9, 8), "uint8")
    names = ["cat", "dog", "owl"]
    batch = {"image": images, "label": np.arange(200) // 80}
    config = saved(
        location, [("image", "uint8", (9, 8)), ("label", "int64")], batch, names, max_object_size=4000
    )
    objds("show", config, "-o", tmp_path / "page.html", "-n", "30")
    page = parsed((tmp_path / "page.html").read_text("utf-8"))
    rows = [int(text(card).partition("#")[2]) for card in page.iter("figure")]
    assert len(set(rows)) == 30
    for row, card in zip(rows, page.iter("figure"), strict=True):
        assert np.array_equal(pixels(card.find(".//img")), images[row])
        assert card.find(".//b").text == names[row // 80]
    assert [bar.get("title") for bar in page.find(".//*[@class='classes']")] == [
        "cat: 80",
        "dog: 80",
        "owl: 40",
    ]
    bars = [bar.get("title") for bar in page.find(".//*[@class='histogram']")]
    assert bars == [f"{n} to {n + 3}: {(images // 4 == n // 4).sum()}" for n in range(0, 256, 4)]
    assert f"mean{images.mean():.4g}" in text(page)
    assert not config.secret_key or config.secret_key not in text(page)


def test_arrays_in_each_layout_become_the_same_picture(folder_location):
    colour = np.random.default_rng(1).integers(0, 256, (8, 10, 3), "uint8")
    colour[0, 0], colour[0, 1] = 0, 255
    layouts = {
        "last": colour,
        "first": colour.transpose(2, 0, 1),
        "unit": colour / 255,
        "standardised": (colour - 100.0) / 50,
        "deep": colour.astype("uint16") * 257,
        "video": np.stack([colour * 0, colour, colour * 0]),
    }
    attributes = [(name, one.dtype, one.shape) for name, one in layouts.items()]
    attributes += [("varying", "uint8", (None, None, 3)), ("file", "image"), ("mask", "uint8", (8, 10))]
    layouts |= {"varying": colour, "file": encoded(colour), "mask": colour[..., 0] % 2}
    config = saved(folder_location, attributes, {name: [one] for name, one in layouts.items()})
    *others, mask = parsed(Reader(config).show().html).iter("img")
    assert [np.array_equal(pixels(one), colour) for one in others] == [True] * 8
    assert np.array_equal(pixels(mask), colour[..., 0] % 2 * 255)


@pytest.mark.parametrize("with_picture", [False, True])
def test_stored_text_stays_text(folder_location, with_picture):
    markup = "\"'><b id=mine>$x$ &amp; <!--"
    attributes = [(markup, "uint8", (8, 8) if with_picture else ()), ("label", "int64"), ("words", "str")]
    attributes += [("json", "json"), ("code", "string", (), 40)]
    batch = {markup: np.zeros((2, *attributes[0][2])), "label": [0, 1], "json": [markup] * 2}
    batch |= {"words": [markup + "\x1b\u202e"] * 2, "code": [markup] * 2}
    config = saved(folder_location, attributes, batch, [markup, "\ud800"], name="<i id=mine>")
    shown = Reader(config).show()
    frame = parsed(shown._repr_html_())
    assert (frame.tag, frame.attrib["sandbox"], frame.get("srcdoc"), len(frame)) == (
        "iframe",
        "",
        shown.html,
        0,
    )
    page = parsed(shown.html.encode().decode())
    assert not page.findall(".//*[@id]")
    assert page.find(".//h1").text == page.find(".//title").text == "<i id=mine>"
    assert page.find(".//h3/span").text == markup
    assert [one.text for one in page.iter("b")] == [markup, "\\ud800"]
    assert page.find(".//*[@class='text']").text == markup + "\\x1b\\u202e"
    assert all(one.get("src").startswith("data:image/") for one in page.findall(".//*[@src]"))
    assert "\x1b" not in objds("describe", config).output


@pytest.mark.parametrize("rows", [0, 1, 6])
def test_every_type_and_odd_values(folder_location, rows):
    shapes = [(), (None,), (None, None)]
    attributes = [DataAttribute(f"{t}{len(s)}", t, s) for t in NUMBER_TYPES for s in shapes]
    fills = [np.nan, 1, np.inf, 0, 3e4, -2]
    batch = {
        one.name: [
            np.full([n * 5] * len(one.shape), fills[n] if one.dtype.kind in "fcV" else n % 2, one.dtype)
            for n in range(rows)
        ]
        for one in attributes
    }
    batch |= {"blob": [bytes(n * 9) for n in range(rows)], "signal": [np.arange(500.0) == 250] * rows}
    attributes += [("blob", "bytes"), ("signal", "float64", (500,))]
    page = parsed(Reader(saved(folder_location, attributes, rows and batch)).show().html)
    assert [one.text for one in page.findall(".//h3/span")] == list(batch)
    assert len(page.findall(".//figure")) == rows
    assert ("1 NaN" in text(page), "1 infinite" in text(page)) == (rows > 0, rows > 2)
    assert not rows or "50,0" in page.findall(".//polyline")[-1].get("points").split()


def test_a_large_dataset_is_sampled_by_range(s3_location, monkeypatch, tmp_path):
    monkeypatch.setattr("objds.summaries.page._SAMPLE_BYTES", 2**17)
    config = saved(s3_location, [("x", "int64", (1024,))], {"x": np.ones((1000, 1024), "int64")})
    reader = Reader(config, cache_folder_path=tmp_path)
    page = parsed(reader.show().html)
    assert [text(one) for one in page.iter("h2")] == ["Attributes 16 random rows", "Rows 16 random rows"]
    assert 0 < reader.stats["bytes_downloaded"] < 2**20
    assert not list(tmp_path.rglob("*.h5"))


def test_many_classes_and_attributes_are_cut_with_a_word(folder_location):
    batch = {"label": np.repeat(np.arange(30), np.arange(30))} | {f"x{n}": np.zeros(435) for n in range(70)}
    attributes = [(name, values.dtype) for name, values in batch.items()]
    config = saved(folder_location, attributes, batch, [f"c{n}" for n in range(30)])
    page = parsed(Reader(config).show(0).html)
    bars = [bar.get("title", bar.text) for bar in page.find(".//*[@class='classes']")]
    assert (bars[0], bars[8], bars[-1]) == ("c29: 29", "19 more", "c0: 0")
    assert "first 64 attributes" in text(page) and len(page.findall(".//section")) == 64


def test_without_pillow_arrays_are_numbers(folder_location, monkeypatch):
    config = saved(folder_location, [("x", "uint8", (8, 8))], {"x": np.full((1, 8, 8), 7)})
    monkeypatch.setitem(sys.modules, "PIL", None)
    page = text(parsed(Reader(config).show().html))
    assert "objds[image]" in page and "[7, 7, 7, 7, 7, 7, 7, 7, …] (8, 8)" in page


def test_a_page_replaces_only_a_page(folder_location, tmp_path):
    config = saved(folder_location, [("x", "int8")], {"x": [1]})
    for name in ("data.h5", "page.html"):
        (tmp_path / name).write_text("old")
    assert "ends in .html" in objds("show", config, "-o", tmp_path / "data.h5", status=1).stderr
    objds("show", config, "-o", tmp_path / "page.html")
    assert (tmp_path / "data.h5").read_text() == "old"
    assert (tmp_path / "page.html").read_text("utf-8") == Reader(config).show().html
    with pytest.raises(ConfigError, match="rows is a whole number from 0 to 1,000"):
        Reader(config).show(1001)
