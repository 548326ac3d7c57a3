"""Orders 1 and 2. Saved states depend on their exact numbers."""
