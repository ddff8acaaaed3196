"""Where the sidecar's reports come from: pushes, the metrics pages of upstreams, and their KV events."""
