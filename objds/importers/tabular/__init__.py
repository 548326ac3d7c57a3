"""The formats that pyarrow reads. Import these modules only once it is known to be there."""
