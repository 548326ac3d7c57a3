"""A value for every sample seen in training and evaluation, written by all ranks at once."""

from objds.samplelog.export import export_log
from objds.samplelog.log import SampleLog
from objds.samplelog.summary import describe_log

__all__ = ["SampleLog", "describe_log", "export_log"]
