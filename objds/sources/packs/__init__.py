"""Documents packed into sequences of one length."""
