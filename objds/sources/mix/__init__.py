"""Several sources, drawn from by weight."""
