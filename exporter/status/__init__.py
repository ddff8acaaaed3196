"""What the status page shows: each source's recent history, its row, its detail, and the summary of them all."""
