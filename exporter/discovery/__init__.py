"""Finding the engines to follow, in a file or among Kubernetes pods."""
