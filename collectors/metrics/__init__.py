"""The table of all metrics, the samples that a snapshot gives, and their text on the metrics page."""
