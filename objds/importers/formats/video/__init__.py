"""Video files, and LeRobot's datasets of them."""
