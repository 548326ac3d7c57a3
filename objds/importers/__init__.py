"""Other people's files in, and ordinary files out."""

from objds.importers.export import export_data
from objds.importers.linking.run import link
from objds.importers.run import ImportReport, import_data

__all__ = ["ImportReport", "export_data", "import_data", "link"]
