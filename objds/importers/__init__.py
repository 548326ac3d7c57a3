"""Other people's files made into datasets: the shared steps, `formats` and `linking`."""

from objds.exporters.run import export_data
from objds.importers.linking.run import link
from objds.importers.run import ImportReport, import_data

__all__ = ["ImportReport", "export_data", "import_data", "link"]
