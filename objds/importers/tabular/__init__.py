"""What the formats that pyarrow reads share. Import these modules only once it is known to be there."""
