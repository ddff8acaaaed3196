"""Pages of KV blocks: which exist, which tier has each, and which move next."""
