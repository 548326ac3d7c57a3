"""What loaders draw items from: rows, windows, packs and mixes."""
