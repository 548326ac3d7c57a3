"""After the survey: one schema and one numbering of classes for all parts."""
