"""NumPy and HDF5 files, with the conventions of netCDF and MATLAB."""
