"""From a corpus to a folder of shards, in a way that can be resumed."""
