"""AnnData's sources as parts. It takes all of them to tell the genes, and the type of each matrix and column."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from objds.datatypes.registry import kind_of
from objds.datatypes.sparse import sparse_name
from objds.errors import ConfigError, DataError
from objds.importers.files.places import Place
from objds.importers.formats.anndata.frames import FrameColumn, column_keys, encoding_of
from objds.importers.formats.anndata.genes import Genes
from objds.importers.formats.anndata.matrices import SPARSE, SparseMatrix, dense_as_sparse, dense_with_columns
from objds.importers.surveying.survey import Array, PartBuilder, Survey, Unreadable, reading
from objds.importers.variables.arrays import add_variable
from objds.importers.variables.base import Group, Node, Variable
from objds.names import listing
from objds.schema import DataAttribute

_NOT_OF_CELLS = ("varm", "varp", "obsp", "uns")

Element = FrameColumn | SparseMatrix | Array


def is_anndata(top: Node) -> bool:
    if not isinstance(top, Group) or not {"obs", "var"} <= set(top.names()):
        return False
    try:
        return all(encoding_of(top.child(key)) == "dataframe" for key in ("obs", "var"))
    except Unreadable:
        return False


def is_element(node: Node) -> bool:
    """Whether its arrays are one column together, and mean nothing apart."""
    return encoding_of(node) in ("categorical", *SPARSE)


def refuse_element(name: str, table: PartBuilder) -> None:
    if table.options.wants(name):
        table.problems[name] = (
            "is a part of an AnnData: take that whole with --group, or its arrays with --raw"
        )


@dataclass
class _Source:
    table: PartBuilder
    elements: dict[str, Element] = field(default_factory=dict)
    places: dict[str, np.ndarray] = field(default_factory=dict)
    """For each list of genes, by name, the places of this source's genes in the joined list."""


class AnnDataFiles:
    def __init__(self, survey: Survey) -> None:
        if survey.options.logs or survey.options.sel:
            raise ConfigError("--logs and --sel are not for AnnData. Use --log-by obs/NAME, and --select.")
        self._survey, self._sources = survey, list[_Source]()
        self._genes = {name: Genes(name, survey) for name in ("var", "raw/var")}

    def add(self, top: Node, origin: str, place: Place) -> None:
        if not isinstance(top, Group) or not is_anndata(top):
            raise DataError(f"{origin} is no AnnData, and other sources are. Import it apart.")
        source = _Source(table := PartBuilder(origin, self._survey.options, place))
        found = list(self._elements_of(top, table))
        table.options.offer([name for name, _, _ in found])
        for name, parent, key in found:
            if table.options.wants(name):
                with table.trying(name):
                    source.elements[name] = self._element(name, parent, key, table)
                    if (genes := _genes_of(name)) and genes not in source.places:
                        frame = _group(parent if name.startswith("raw/") else top, "var")
                        source.places[genes] = self._genes[genes].add(frame, origin)
        table.require_readable()
        self._sources.append(source)

    def finish(self) -> None:
        by_name: dict[str, list[Element]] = {}
        for source in self._sources:
            for name, element in source.elements.items():
                by_name.setdefault(name, []).append(element)
        types = {name: self._shared_type(name, elements) for name, elements in by_name.items()}
        for source in self._sources:
            table, classes = source.table, dict[str, list[str]]()
            for name, element in source.elements.items():
                with reading(table.origin), table.trying(name):
                    if not isinstance(element, FrameColumn):
                        table.arrays.append(self._matrix(name, element, types[name], source))
                    elif types[name] is None:
                        table.arrays.append(element.values_array(name, table))
                    else:
                        coded = element.as_categories()
                        table.arrays.append(coded.codes_array(name))
                        classes[name] = [str(one) for one in np.asarray(coded.categories).tolist()]
            self._survey.parts.append(part := table.part())
            part.classes = classes
        for genes in self._genes.values():
            genes.keep()

    def _elements_of(self, top: Group, table: PartBuilder) -> Iterator[tuple[str, Group, str]]:
        """Each element's name, its group, and its key in that group."""
        present, options = top.names(), table.options
        if "X" in present:
            yield "X", top, "X"
        for kind in (kind for kind in ("layers", "obsm", "obs") if kind in present):
            with table.trying(kind):
                group = _group(top, kind)
                for key in column_keys(group) if kind == "obs" else group.names():
                    with table.trying(name := f"{kind}/{key}"):
                        if kind == "obsm" and encoding_of(node := group.child(key)) == "dataframe":
                            assert isinstance(node, Group)
                            yield from (
                                (f"{name}/{column}", node, column) for column in column_keys(node)[1:]
                            )
                        else:
                            yield name, group, key
        others = [key for key in (*_NOT_OF_CELLS, "raw") if key in present and _is_filled(top, key)]
        if "raw" in others and options.select.matches("raw/X"):
            others.remove("raw")
            yield "raw/X", _group(top, "raw"), "X"
        for key in ("var", "raw", *_NOT_OF_CELLS):
            options.skip.position(key)  # so that a pattern which names it has matched
        if others and not options.select:
            advice = " --select raw/X takes that matrix." * ("raw" in others)
            self._survey.note(f"AnnData's {listing(others)} were left out.{advice}")

    def _element(self, name: str, parent: Group, key: str, table: PartBuilder) -> Element:
        if encoding_of(parent) == "dataframe":
            return FrameColumn.of(parent, key)
        node, is_linked = parent.child(key), self._survey.is_link and _genes_of(name) is not None
        if isinstance(node, Group) and encoding_of(node) in SPARSE:
            return SparseMatrix.of(node, is_linked)
        if not isinstance(node, Variable) or (_genes_of(name) and len(node.shape) != 2):
            raise Unreadable(f"is AnnData's {encoding_of(node)!r:.40}, which is no matrix")
        add_variable(table, name, node, self._survey, is_linked=is_linked)
        if not (array := table.arrays.pop()).schema:
            raise Unreadable(table.problems.get(name, "holds nothing"))
        return array

    def _shared_type(self, name: str, elements: list[Element]) -> str | None:
        """The type of a sparse matrix, or of category codes, over all files. None where values come as they are."""
        expected = self._survey.expected_type(name)
        if columns := [one for one in elements if isinstance(one, FrameColumn)]:
            if name in self._survey.stored.types:
                has_classes = name in self._survey.stored.classes
            else:
                wants_values = kind_of(expected).is_text or name == self._survey.options.log_by
                has_classes = any(one.categories is not None for one in columns) and not wants_values
            return "int32" if has_classes else None
        if kind_of(expected).is_sparse:
            return expected
        if not any(isinstance(one, SparseMatrix) for one in elements):
            return None
        if expected:
            raise ConfigError(
                f"{name!r} is sparse, and can't be stored as {expected}. Give it a type such as sparse[float64], "
                f"and read it with decode={{{name!r}: 'dense'}}."
            )
        dtypes = (one.schema[0].dtype if isinstance(one, Array) else one.dtype for one in elements)
        widest = reduce(np.promote_types, dtypes).name
        return sparse_name("float32" if widest == "float16" else widest)

    def _matrix(
        self, name: str, element: SparseMatrix | Array, sparse_type: str | None, source: _Source
    ) -> Array:
        width = element.width if isinstance(element, SparseMatrix) else (*element.schema[0].shape, 0)[0]
        places = None
        if genes := _genes_of(name):
            if len(places := source.places[genes]) != width:
                raise Unreadable(f"has {width:,} columns, and {genes} lists {len(places):,} genes")
            width = len(self._genes[genes])
            is_in_order = np.array_equal(places, np.arange(len(places)))
            places = None if is_in_order and (sparse_type or len(places) == width) else places
        if isinstance(element, SparseMatrix):
            array = element.array(DataAttribute(name, sparse_type, width), places)
        elif sparse_type:
            array = dense_as_sparse(element, DataAttribute(name, sparse_type, width), places)
        else:
            array = element if places is None else dense_with_columns(element, places, width or 0)
        if genes:
            array.meanings[name] = {"dimensions": ["obs", genes]}
        else:  # Its chunks span far more rows than a shard of the matrices has.
            array.addresses = {name: "an annotation of cells"}
        return array


def _genes_of(name: str) -> str | None:
    return "raw/var" if name == "raw/X" else "var" if name == "X" or name.startswith("layers/") else None


def _group(parent: Group, key: str) -> Group:
    if not isinstance(found := parent.child(key), Group):
        raise Unreadable(f"has a {key!r} that is no group")
    return found


def _is_filled(top: Group, key: str) -> bool:
    try:
        return bool(_group(top, key).names())
    except Unreadable:
        return False
