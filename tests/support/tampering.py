"""Changes stored objects behind objds' back."""

import json

from objds.format.commit import seal
from objds.format.digest import digest_of
from objds.format.keys import commit_key
from objds.format.snapshot import snapshot_of


def shards_of(config):
    return snapshot_of(config.history()).shards


def contents(config, key):
    return config.store().get(key, 2**30)


def overwrite(config, key, data):
    config.store().delete([key])
    config.store().put(key, [data])


def flipped(data, place):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


def flip(config, key, place):
    overwrite(config, key, flipped(contents(config, key), place))


def forge_commit(config, change, version=1):
    """Edit a commit's JSON and seal it again, as someone with write access could."""
    document = json.loads(contents(config, commit_key(version)))
    del document["digest"]
    change(document)
    overwrite(config, commit_key(version), seal(json.dumps(document).encode()))


def forge_shard(config, image, table):
    """Replace the first shard, and make its commit vouch for the new bytes."""
    overwrite(config, shards_of(config)[0].key, image + table)
    vouched = {
        "size": len(image) + len(table),
        "digest": digest_of([image, table]),
        "table_offset": len(image),
        "table_digest": digest_of([table]),
    }
    forge_commit(config, lambda document: document["shards"][0]["files"][0].update(vouched))


def image_and_table(config):
    shard = shards_of(config)[0]
    data = contents(config, shard.key)
    return data[: shard.table_offset], data[shard.table_offset :]
