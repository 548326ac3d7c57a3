"""The saver and its upload workers."""
