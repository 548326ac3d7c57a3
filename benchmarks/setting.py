"""What the harness tells a job. Imported by both environments, so it needs neither objds nor minio."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload

REGION = "us-east-1"


@dataclass(frozen=True)
class Setting:
    contender: str
    workload: Workload | None
    endpoint: str
    """The server, or the proxy in front of it."""
    direct_endpoint: str
    access_key: str
    secret_key: str
    folder: Path
    """Shared by the jobs of one case and workload, and removed after them."""
    seconds: float
    """The time box."""

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def location(self, bucket: str | dict[str, str]) -> dict[str, str]:
        """Keywords for a `DataConfig`. A bucket on another server is given as such keywords."""
        if isinstance(bucket, dict):
            return bucket | {"dataset_name": "rows"}
        keys = {"access_key": self.access_key, "secret_key": self.secret_key}
        return {"endpoint": self.endpoint, "bucket": bucket, "dataset_name": "rows", **keys}

    def environment(self) -> dict[str, str]:
        url = f"http://{self.endpoint}"
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_ENDPOINT_URL": url,
            "S3_ENDPOINT_URL": url,
            "TMPDIR": str(self.folder),
            "OBJDS_CACHE": str(self.folder / "cache"),
        }
