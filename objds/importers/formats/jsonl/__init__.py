"""JSON Lines: the types of the values, and the rows."""
