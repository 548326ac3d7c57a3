"""WebDataset tars: neighbouring members of one name are a row, and each extension an attribute."""
