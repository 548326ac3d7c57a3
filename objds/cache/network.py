"""Tells whether a folder is on a network file system, where one host may not see another's locks."""

import os
import re
from contextlib import suppress

_MOUNTS = "/proc/self/mounts"
_NETWORK = re.compile(
    r"(fuse\.)?(nfs4?|lustre|gpfs|beegfs|ceph(-fuse)?|cifs|smb3|afs|panfs|wekafs|pvfs2|gfs2|ocfs2|dvs|glusterfs"
    r"|juicefs|sshfs|daos|quobyte|gcsfuse|s3fs|rclone)"
)


def network_file_system(path: str) -> str | None:
    """The type of the path's network file system, such as "nfs4". None for a local disk, and except on Linux."""
    path, nearest, kind = os.path.join(os.path.realpath(path), ""), "", ""
    with suppress(OSError), open(_MOUNTS, "rb") as mounts:
        for line in mounts:
            _, escaped, name, *_ = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
            folder = os.path.join(os.fsdecode(point), "")
            if path.startswith(folder) and len(folder) >= len(nearest):  # A later mount hides an earlier one.
                nearest, kind = folder, os.fsdecode(name)
    return kind if _NETWORK.fullmatch(kind) else None
