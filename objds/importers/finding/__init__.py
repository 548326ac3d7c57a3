"""The first step: from what the user names to the files of one format."""
