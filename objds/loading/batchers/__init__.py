"""Where a batch ends: at a fixed size, at a budget of tokens, or with its group."""
