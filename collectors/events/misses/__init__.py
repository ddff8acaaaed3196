"""Why prompt tokens miss, from the KV events of all the replicas of a model."""
