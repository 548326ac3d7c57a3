"""Zarr stores as parts."""

import json
from collections.abc import Iterator, Sequence

from objds.errors import ConfigError, DataError
from objds.importers.files.places import SourceFile, state_of
from objds.importers.formats.anndata.cells import AnnDataFiles, is_anndata, is_element, refuse_element
from objds.importers.formats.zarr.nodes import DIMENSIONS, ZarrGroup, ZarrVariable, node_of
from objds.importers.formats.zarr.stores import open_store
from objds.importers.surveying.survey import Log, PartBuilder, Survey, Unreadable, reading
from objds.importers.variables.archive import Archive
from objds.importers.variables.base import Group, Node, Variable
from objds.importers.variables.constants import MAX_METADATA_BYTES
from objds.names import listing
from objds.schema import MAX_NAME_DEPTH

_MAX_NODES = 100_000


def survey_zarr(stores: Sequence[SourceFile], survey: Survey) -> None:
    with reading(stores[0].path):
        first = _top(stores[0], survey)
        holds_cells = not survey.options.raw and is_anndata(first)
    if holds_cells:
        cells = AnnDataFiles(survey)
        for store in stores:
            with reading(store.path):
                cells.add(
                    first if store is stores[0] else _top(store, survey), _origin(store, survey), store.path
                )
        return cells.finish()
    archive, unit = Archive(survey), survey.options.logs
    if unit == "group":
        raise ConfigError("A log of Zarr is a store (--log-per file) or a trajectory (--log-per axis).")

    def add(store: SourceFile) -> None:
        stem, table = (
            store.name.removesuffix(store.path.suffix),
            PartBuilder(_origin(store, survey), survey.options, store.path),
        )
        with reading(store.path):
            variables = dict(_walk(first if store is stores[0] else _top(store, survey), table, survey))
            for add_array in archive.arrange(variables, table, stem if unit == "axis" else None).values():
                add_array()
            if (part := archive.add_part(table, stem if unit == "axis" else None)) and not survey.is_link:
                places = (variables[array.name].place for array in part.arrays if array.schema)
                survey.states |= {place: state_of(place) for place in places if place}
        if part and unit in (True, "file"):
            part.logs = [Log(stem, 0, part.rows or 0)]

    archive.add_all(stores, add)
    archive.finish()


def _origin(store: SourceFile, survey: Survey) -> str:
    return f"{store.path}:/{survey.options.group}" if survey.options.group else str(store.path)


def _top(store: SourceFile, survey: Survey) -> Group | Variable:
    node: Group | Variable = node_of(open_store(store.path), store.path)
    path = survey.options.group
    for key in filter(None, path.split("/")):
        if not isinstance(node, Group) or key not in node.names():
            there = listing(node.names()) if isinstance(node, Group) else "no groups"
            raise ConfigError(f"{store.path} has no group {path!r}. In {node.path!r} there are: {there}.")
        try:
            node = node.child(key)
        except Unreadable as problem:
            raise DataError(f"{key!r} in {store.path} {problem}.") from None
    return node


def _walk(top: Group | Variable, table: PartBuilder, survey: Survey) -> Iterator[tuple[str, Variable]]:
    visited = 0

    def below(node: Group | Variable, name: str) -> Iterator[tuple[str, Variable]]:
        nonlocal visited
        _keep_attributes(node, name or "/", table, survey)
        if isinstance(node, Variable):
            yield name, node
            return
        if is_element(node) and not survey.options.raw:
            return refuse_element(name, table)
        keys = node.names()
        if (visited := visited + len(keys)) > _MAX_NODES or name.count("/") > MAX_NAME_DEPTH:
            raise DataError(
                f"{table.origin} holds over {_MAX_NODES:,} arrays and groups, or groups over {MAX_NAME_DEPTH} "
                "deep. Choose a part of it with --group."
            )
        names = [f"{name}/{key}".lstrip("/") for key in keys]
        table.options.offer(names)
        for key, its_name in zip(keys, names, strict=True):
            if its_name in table.options.skip:
                table.options.wants(its_name)
                continue
            with table.trying(its_name):
                yield from below(node.child(key), its_name)

    return below(top, top.path.rpartition("/")[2] if isinstance(top, Variable) else "")


def _keep_attributes(node: Node, name: str, table: PartBuilder, survey: Survey) -> None:
    assert isinstance(node, ZarrGroup | ZarrVariable)
    kept = {key: value for key, value in node.attributes.items() if key != DIMENSIONS}
    if len(json.dumps(kept)) > MAX_METADATA_BYTES:
        survey.note(f"The attributes of {name!r} were left out: they take over 1 MiB.")
    elif kept:
        survey.metadata.setdefault(table.origin, {})[name] = kept
