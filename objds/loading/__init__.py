"""Walks an order batch by batch, ahead of the loop, with a state that resumes."""
