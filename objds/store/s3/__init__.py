"""S3 and MinIO. Nothing is imported here: `settings` must load without minio, which is slow to import."""
