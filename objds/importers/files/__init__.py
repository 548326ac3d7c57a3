"""Source files wherever they lie: on disk, in a bucket or on a web server."""
