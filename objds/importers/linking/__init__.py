"""Linking: the survey of an import, published as an index of the sources' chunks instead of a copy."""
