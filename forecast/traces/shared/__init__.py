"""What the readers of the trace formats have in common: records, block keys, text and chat templates."""
