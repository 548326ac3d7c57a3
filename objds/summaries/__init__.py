"""Figures about a dataset's values, and a page that shows them beside some rows."""
