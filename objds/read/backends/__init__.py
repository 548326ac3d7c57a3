"""Where rows are gathered from: cached shards, or ranges of the store's objects."""
