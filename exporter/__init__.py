"""The sidecar: its listeners, its routes and its sources. It never imports torch."""
