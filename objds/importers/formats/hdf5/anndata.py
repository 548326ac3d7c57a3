"""AnnData's files: a row is a cell, its categories are stored as codes, and its genes are listed apart."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import h5py
import numpy as np

from objds.format.digest import digest_of
from objds.importers.batches import Batch, even_reads
from objds.importers.fields import add_array
from objds.importers.formats.hdf5.bit_fields import attribute
from objds.importers.formats.hdf5.files import follow, require_readable, text_attribute
from objds.importers.nulls import MASK_ENDING, nulls_refused
from objds.importers.survey import Array, Survey, Table, Unreadable, row_bytes
from objds.schema import DataAttribute

Found = tuple[str, Any, str]
_SPARSE = ("csr_matrix", "csc_matrix")
_NOT_OF_CELLS = ("var/", "varm/", "varp/", "obsp/", "uns/", "raw/var/", "raw/varm/")
_OLD_CATEGORIES = "__categories"
"""Up to AnnData 0.7, a group beside the codes."""
_TEXT_BYTES = 100


def is_element(node: Any) -> bool:
    """Whether its datasets are one column together, and mean nothing apart."""
    if isinstance(node, h5py.Group):
        return _encoding(node) in ("categorical", *_SPARSE)
    return "categories" in node.attrs and isinstance(attribute(node, "categories"), h5py.Reference)


def of_cells(top: Any, found: Sequence[Found], table: Table, survey: Survey) -> list[Found]:
    """Unless --select chooses, what isn't about cells is left out, even where it has as many rows."""
    if table.options.select:
        return list(found)
    others = _NOT_OF_CELLS if _is_anndata(top) else ()
    kept = []
    for one in found:
        if one[0].startswith(others):
            survey.note(
                "AnnData's var, varm, varp, obsp and uns were left out: they have no row for each cell."
            )
            table.options.wants(one[0])  # so that a pattern which names it has matched
        elif _OLD_CATEGORIES not in one[0].split("/"):
            kept.append(one)
    return kept


def note_genes(top: Any, table: Table, survey: Survey) -> None:
    """A matrix's columns must be the same genes in all sources."""
    if not _is_anndata(top):
        return
    for array in table.arrays:
        if array.schema and (array.name in ("X", "raw/X") or array.name.startswith("layers/")):
            with table.trying(array.name):
                listed = "raw/var" if array.name == "raw/X" else "var"
                frame = follow(follow(top, "raw") if array.name == "raw/X" else top, "var")
                genes = _values(follow(frame, text_attribute(frame, "_index") or "_index")).tolist()
                ends = f"{genes[0]!s:.20} to {genes[-1]!s:.20}" if genes else "nothing"
                told = {"genes": f"{ends} ({digest_of([repr(genes).encode()])[:12]})"}
                array.meanings[array.name] = array.meanings.get(array.name, {}) | told
                if not survey.parts and array.name not in survey.stored.meanings:
                    survey.metadata.setdefault(table.origin, {}).setdefault(listed, {})["values"] = genes


def add_element(table: Table, name: str, node: Any, reopen: Callable[[], Any], survey: Survey) -> None:
    options, is_group = table.options, isinstance(node, h5py.Group)
    if _encoding(node) in _SPARSE:
        if options.wants(name) or any(options.wants(f"{name}/{key}") for key in node):
            table.problems[name] = "is a sparse matrix: save its toarray() instead"
        return
    codes_name = f"{name}/codes" if is_group else name
    listed = f"{name}/categories" if is_group else posixpath.join(posixpath.dirname(name), _OLD_CATEGORIES)
    picks_codes = options.skip.matches(listed) or (
        options.select.matches(codes_name) and not options.select.matches(name)
    )
    if picks_codes:
        options.wants(listed)
    if not options.wants(codes_name if picks_codes else name):
        return
    codes = follow(node, "codes") if is_group else node
    categories = _values(follow(node, "categories") if is_group else node.file[attribute(node, "categories")])
    reopen_codes = (lambda: reopen()["codes"]) if is_group else reopen
    if picks_codes:  # Equal codes must then stand for equal values in all sources.
        add_array(
            table, codes_name, codes.dtype, codes.shape, lambda: nullcontext(lambda a, b: reopen_codes()[a:b])
        )
        table.arrays[-1].meanings[codes_name] = {"values": categories.tolist()}
    else:
        require_readable(codes)
        table.arrays.append(_categorical(name, categories, len(codes), reopen_codes, table))


def _categorical(
    name: str, categories: np.ndarray, rows: int, reopen: Callable[[], Any], table: Table
) -> Array:
    """The code -1, for a missing value, finds the entry that is added at the end."""
    is_text, is_masked = categories.dtype.hasobject, name in table.options.mask
    known = np.append(categories, np.array(["" if is_text else 0], categories.dtype))
    schema = (
        DataAttribute(name, "str" if is_text else categories.dtype.name),
        *[DataAttribute(name + MASK_ENDING, "bool")] * is_masked,
    )

    def read(share: float) -> Iterator[Batch]:
        again = reopen()

        def batch(start: int, stop: int) -> Batch:
            codes = again[start:stop]
            if codes.min() < -1 or codes.max() >= len(categories):
                raise ValueError(f"{name!r} has codes that stand for none of its categories")
            if codes.min() < 0 and not is_masked:
                raise nulls_refused(table.origin, [name], f", first at row {start + codes.argmin():,}")
            values = known[codes].tolist() if is_text else known[codes]
            return {name: values, **({name + MASK_ENDING: codes >= 0} if is_masked else {})}

        return even_reads(batch, rows, _TEXT_BYTES, share)

    size = row_bytes(schema)
    return Array(name, schema, rows, size and size * rows, read)


def _values(node: Any) -> np.ndarray:
    """Of an index or a list of categories, neither of which has missing ones."""
    dataset = follow(node, "values") if isinstance(node, h5py.Group) else node
    require_readable(dataset)
    if len(dataset.shape or ()) != 1:
        raise Unreadable(f"is described by {dataset.name!r}, which is no list")
    values: np.ndarray = dataset.asstr("utf-8")[()] if h5py.check_string_dtype(dataset.dtype) else dataset[()]
    return values


def _is_anndata(top: Any) -> bool:
    return isinstance(top, h5py.Group) and all(
        isinstance(top.get(key, getlink=True), h5py.HardLink) and _encoding(top[key]) == "dataframe"
        for key in ("obs", "var")
    )


def _encoding(node: Any) -> str | None:
    return text_attribute(node, "encoding-type")
