"""What a loader's worker processes need."""
