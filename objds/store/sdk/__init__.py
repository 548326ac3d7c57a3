"""What the stores on a vendor's SDK share: its transport, and objds's deadlines and errors around it."""
