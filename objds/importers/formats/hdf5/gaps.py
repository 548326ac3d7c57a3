"""The parts of a dataset that nothing was written to, where HDF5 gives fill values without a word."""

import math
from typing import Any

import h5py

from objds.importers.formats.hdf5.files import virtual_sources
from objds.importers.surveying.survey import Survey, Unreadable


def check_gaps(dataset: Any, name: str, origin: str, survey: Survey) -> None:
    """Whole rows of a virtual dataset that have no source are refused. Other gaps may be meant."""
    if not dataset.shape or not dataset.size:
        return
    if dataset.is_virtual:
        runs, mapped = _mapped(dataset)
        if (row := _first_row_outside(runs)) < len(dataset) and not survey.options.raw:
            raise Unreadable(
                f"is virtual, and its row {row:,} has no source (--raw takes the fill values as rows)"
            )
        has_gaps = mapped < dataset.size
    elif dataset.chunks:
        chunks = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
        has_gaps = dataset.id.get_num_chunks() < chunks
    else:
        has_gaps = not dataset.id.get_storage_size()
    if has_gaps:
        survey.tally(
            "have parts that were never written, which come as fill values", f"{name} in {origin}", "arrays"
        )


def _mapped(dataset: Any) -> tuple[list[tuple[int, int]], int]:
    """The runs of rows that sources lie in, and how many values they give."""
    runs, mapped = [], 0
    for mapping, source in virtual_sources(dataset):
        place, taken = mapping.vspace, mapping.src_space
        if _is_unlimited(place):
            return [(0, len(dataset))], dataset.size  # Its sources decide its size.
        if not place.get_select_npoints():
            continue
        if taken.get_select_type() == h5py.h5s.SEL_ALL:
            is_short = source.size < place.get_select_npoints()
        else:
            is_short = any(
                last >= size for last, size in zip(taken.get_select_bounds()[1], source.shape, strict=True)
            )
        if is_short:
            raise Unreadable(
                f"is virtual, and its source in {mapping.file_name!r} is smaller than it should be"
            )
        first, last = place.get_select_bounds()
        runs.append((first[0], last[0] + 1))
        mapped += place.get_select_npoints()
    return runs, mapped


def _is_unlimited(space: Any) -> bool:
    is_regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return is_regular and any(h5py.h5s.UNLIMITED in sizes for sizes in space.get_regular_hyperslab())


def _first_row_outside(runs: list[tuple[int, int]]) -> int:
    reached = 0
    for start, stop in sorted(runs):
        if start <= reached:
            reached = max(reached, stop)
    return reached
