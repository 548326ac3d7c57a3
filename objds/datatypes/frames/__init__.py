"""Video frames as compressed packets: their stored form, and the way from and to pixels and files."""
