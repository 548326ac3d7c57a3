"""CSV and TSV: the layout of a file, the types of its columns, and its rows."""
