"""The HDF5 format's entry point, which the registry names."""

from collections.abc import Sequence

from objds.importers.files.places import SourceFile
from objds.importers.formats.anndata.cells import AnnDataFiles, is_anndata
from objds.importers.formats.hdf5.logs import survey_logs
from objds.importers.formats.hdf5.parts import HDF5Files, survey_hdf5
from objds.importers.surveying.survey import Survey, reading


def survey_files(files: Sequence[SourceFile], survey: Survey) -> None:
    opened, options = HDF5Files(survey), survey.options
    with reading(files[0].path):
        holds_cells = not options.raw and is_anndata(opened.top(files[0].path))
    if not holds_cells:
        return (survey_logs if options.logs else survey_hdf5)(files, opened, survey)
    cells = AnnDataFiles(survey)
    for path in (file.path for file in files):
        with reading(path):
            cells.add(opened.top(path), f"{path}:/{options.group}" if options.group else str(path), path)
    cells.finish()
