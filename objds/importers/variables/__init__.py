"""Named arrays with dimensions and CF conventions, as netCDF, HDF5, Zarr and xarray all hold them."""
