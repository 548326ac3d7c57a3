"""Where the registry enters this format."""

from collections.abc import Sequence

from objds.importers.formats.hdf5.logs import survey_logs
from objds.importers.formats.hdf5.parts import survey_hdf5
from objds.importers.places import SourceFile
from objds.importers.survey import Survey


def survey_files(files: Sequence[SourceFile], survey: Survey) -> None:
    (survey_logs if survey.options.logs else survey_hdf5)(files, survey)
