"""The shard cache that the processes of a node share."""
