"""Runs of rows around anchors."""
