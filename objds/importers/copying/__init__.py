"""The last step of an import: the rows, logs and files go to a saver."""
