"""One publisher's cached and evicted blocks, as its events describe them."""
