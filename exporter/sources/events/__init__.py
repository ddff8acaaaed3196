"""Receiving KV events: the sockets of each publisher, and the order in which their batches are applied."""
