"""The sidecar: its listeners, the store of pushed reports, and the status page. It never imports torch."""
