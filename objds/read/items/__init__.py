"""What a reader or loader counts: views of rows, and windows around anchors."""
