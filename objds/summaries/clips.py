"""A video's row on a page: a player and a strip of the frames from there on."""

from xml.etree.ElementTree import Element

import numpy as np

from objds.datatypes.frames.decoding import decoded_in_order
from objds.datatypes.frames.encoding import mp4_of
from objds.fetching.columns import Plan
from objds.schema import DataAttribute
from objds.summaries.markup import tag
from objds.summaries.pictures import data_url, picture, thumbnail
from objds.views.logs import all_logs
from objds.views.view import View

_CLIP_FRAMES, _STRIP_FRAMES = 48, 4
_STRIP_SIDE, _PLAYER_SIDE = 112, 320
_CRF = 26


def clip(view: View, attribute: DataAttribute, row: int) -> Element:
    """The player for a row's video. The clip ends with its log, and shows no row that the view leaves out."""
    storage, stops = view.storage, all_logs(view.storage).stops
    rows = np.arange(row, min([row + _CLIP_FRAMES, storage.shards.rows, *stops[stops > row][:1]]))
    rows = rows[: np.append(view.indices_of(rows) < 0, True).argmax()]
    frames = [
        one for _, (some,) in View(storage, rows).scan(Plan(storage.shards, [attribute])) for one in some
    ]
    small: list[np.ndarray] = []
    for pixels in decoded_in_order(frames):
        if isinstance(pixels, Exception):
            break
        image = thumbnail(pixels, _PLAYER_SIDE)
        # Browsers play only frames of even sizes.
        size = small[0].shape[1::-1] if small else [max(2, side // 2 * 2) for side in image.size]
        small.append(np.asarray(image.resize(size)))
    if not small:
        return tag("span.warning", "doesn't decode")
    movie = mp4_of(iter(small), _CLIP_FRAMES, _CRF, frames[0].groups[-1].codec.rate)
    player = tag(
        "video", src=data_url("video/mp4", movie), controls="", loop="", muted="", title=attribute.name
    )
    places = np.unique(np.linspace(0, len(small) - 1, _STRIP_FRAMES).astype(int)).tolist()
    strip = (picture(small[at], f"{attribute.name}, row {row + at}", side=_STRIP_SIDE) for at in places)
    return tag("div.clip", player, tag("div.strip", *strip))
