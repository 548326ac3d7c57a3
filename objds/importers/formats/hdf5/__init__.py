"""HDF5 and the formats built on it: which arrays and rows a file holds, and how they are decoded."""
