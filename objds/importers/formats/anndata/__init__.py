"""AnnData, in HDF5 or in Zarr: a row is a cell."""
