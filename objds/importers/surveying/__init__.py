"""The terms in which every format describes its sources."""
