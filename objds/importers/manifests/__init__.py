"""Files that say which of a folder's files hold rows, and what their columns are."""
