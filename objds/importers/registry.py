"""The formats that can be imported. A new one is an entry here, and a file or folder in `formats`."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from objds.errors import import_extra
from objds.importers.files.endings import AUDIO_ENDINGS, IMAGE_ENDINGS, VIDEO_ENDINGS
from objds.importers.files.places import Place, SourceFile
from objds.importers.surveying.survey import Survey

_PYARROW = ("pyarrow.parquet", "parquet")
_CSV_OPTIONS = ("mask", "separator", "quote", "header", "decimal", "encoding")


@dataclass(frozen=True)
class Format:
    """How a format's files are recognised, and what surveys them. Its code is loaded on first use."""

    name: str
    surveyor: str
    """`module:function` in `formats`. It takes the sources and a `Survey`, and adds a `Part` for each run of rows."""
    endings: str = ""
    magic: tuple[bytes, ...] = ()
    """What its files begin with."""
    folder_test: str | None = None
    """`module:function` that says whether a folder is one dataset. Such folders are its sources, not their files."""
    folder_state: str | None = None
    """`module:function` that gives a text which changes with such a folder. By default all its files count."""
    manifest: str | None = None
    """`module:function` in `importers`. It takes the files and a `Survey`, and gives those that hold current rows."""
    aliases: tuple[str, ...] = ()
    """Other values of --from, which the surveyor finds in `Options.format`."""
    options: tuple[str, ...] = ()
    """The format-specific options that it takes."""
    needs: tuple[str, str] | None = None
    """An optional package, and the extra that has it."""
    streamed: bool = False
    """It is read from start to end, so its files may be compressed as a whole."""
    companion: bool = False
    """Beside another format's files, its own are mostly indexes, notes or archives."""
    row_per_file: bool = False
    """Each file is one row, or one log. The surveyor chooses the split, and reports the files that can't be read."""
    links: bool = False
    """Its surveyor fills `Array.addresses`, so its rows can stay where they lie."""

    def current(self, files: list[SourceFile], survey: Survey) -> list[SourceFile]:
        """The files that their manifests still list."""
        if self.manifest is None:
            return files
        try:  # A manifest may need a wider extra than its format does, and must be the first to say so.
            listed = pkgutil.resolve_name(f"objds.importers.{self.manifest}")
        except ImportError:
            self._require_package()
            raise
        return list(listed(files, survey))

    def survey(self, sources: Sequence[Any], survey: Survey) -> None:
        self._require_package()
        _load(self.surveyor)(sources, survey)

    def is_dataset(self, folder: Place) -> bool:
        return self.folder_test is not None and bool(_load(self.folder_test)(folder))

    def state_of(self, folder: Place) -> str:
        assert self.folder_state is not None
        self._require_package()
        return str(_load(self.folder_state)(folder))

    def _require_package(self) -> None:
        if self.needs:
            import_extra(*self.needs, f"Importing {self.name}")


_ENTRIES = (
    Format(
        "hdf5",
        "hdf5.surveyor:survey_files",
        "h5 h5ad hdf5 hdf he5 hd5 h5py mat nc nc4 nxs",
        aliases=("pandas",),
        options=("group", "logs", "row_axis", "mask", "sel"),
        links=True,
    ),
    Format(
        "zarr",
        "zarr.parts:survey_zarr",
        "zarr",
        folder_test="zarr.recognising:is_store",
        folder_state="zarr.stores:state_of_store",
        options=("group", "logs", "mask", "sel"),
        needs=("zarr", "zarr"),
        links=True,
    ),
    Format("npy", "numpy_files:survey_npy", "npy", (b"\x93NUMPY",), options=("join",), links=True),
    Format("npz", "numpy_files:survey_npz", "npz", (b"PK\x03\x04", b"PK\x05\x06")),
    Format(
        "parquet",
        "parquet:survey_parquet",
        "parquet parq pq",
        (b"PAR1",),
        manifest="manifests.delta:live_files",
        options=("mask",),
        needs=_PYARROW,
    ),
    Format(
        "arrow",
        "arrow:survey_arrow",
        "arrow arrows feather ipc",
        (b"ARROW1",),
        manifest="manifests.saved:listed_files",
        options=("mask",),
        needs=_PYARROW,
        companion=True,
    ),
    Format(
        "csv",
        "csv.parts:survey_csv",
        "csv tsv tab",
        options=_CSV_OPTIONS,
        needs=_PYARROW,
        streamed=True,
        companion=True,
    ),
    Format(
        "jsonl",
        "jsonl.parts:survey_jsonl",
        "jsonl ndjson",
        aliases=("json",),
        options=("mask", "encoding"),
        needs=_PYARROW,
        streamed=True,
        companion=True,
    ),
    Format(
        "webdataset",
        "webdataset.parts:survey_webdataset",
        "tar tgz",
        links=True,
        options=("mask",),
        streamed=True,
        companion=True,
    ),
    Format(
        "megatron",
        "megatron:survey_megatron",
        magic=(b"MMIDIDX\0",),
        manifest="formats.megatron:index_files",
        companion=True,
        links=True,
    ),
    Format(
        "images",
        "images:survey_images",
        IMAGE_ENDINGS,
        row_per_file=True,
    ),
    Format("audio", "images:survey_sounds", AUDIO_ENDINGS, row_per_file=True, needs=("soundfile", "audio")),
    Format(
        "video",
        "video.parts:survey_videos",
        VIDEO_ENDINGS,
        row_per_file=True,
        options=("gop",),
        needs=("av", "video"),
        links=True,
    ),
    Format(
        "lerobot",
        "video.lerobot:survey_lerobot",
        folder_test="video.parts:is_lerobot",
        options=("gop", "mask"),
        links=True,
        needs=_PYARROW,
    ),
    Format(
        "media",
        "media:survey_media",
        manifest="formats.media:split_later",
        options=(*_CSV_OPTIONS, "gop"),
        links=True,
        needs=_PYARROW,
    ),
    Format("matorage", "matorage:survey_matorage", folder_test="matorage:is_matorage"),
)
FORMATS = {name: entry for entry in _ENTRIES for name in (entry.name, *entry.aliases)}
"""By the values of --from."""
FORMAT_OF = {f".{ending}": entry.name for entry in _ENTRIES for ending in entry.endings.split()}
"""The format's name for each extension."""
IN_MEMORY = Format("arrow", "memory:survey_memory", options=FORMATS["arrow"].options, needs=_PYARROW)
"""Its sources are the caller's tables."""
XARRAY = Format("xarray", "xarray_datasets:survey_xarray", options=("sel",))


def _load(name: str) -> Any:
    return pkgutil.resolve_name(f"objds.importers.formats.{name}")
