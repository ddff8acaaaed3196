"""What the listeners serve: the metrics page, the status page, the probes and the push API."""
