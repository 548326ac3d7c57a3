# A MinIO for local work: `docker compose up`, then endpoint="127.0.0.1:9000".
# The tests start their own server with this file's command and environment.
name: objds

services:
  minio:
    image: ${OBJDS_MINIO_IMAGE:-pgsty/silo:RELEASE.2026-08-06T00-00-00Z}
    command: server /data --address :9000 --console-address :9001
    environment:
      MINIO_ROOT_USER: ${OBJDS_MINIO_USER:-minioadmin}
      MINIO_ROOT_PASSWORD: ${OBJDS_MINIO_PASSWORD:-minioadmin}
      MINIO_UPDATE: "off"
    ports:
      - 127.0.0.1:${OBJDS_MINIO_PORT:-9000}:9000
      - 127.0.0.1:${OBJDS_MINIO_CONSOLE_PORT:-9001}:9001
    volumes:
      - data:/data
    healthcheck:
      test: [CMD-SHELL, "curl -fsS http://127.0.0.1:9000/minio/health/live || mc ready local"]
      interval: 2s
      timeout: 5s
      retries: 30

volumes:
  data:
