"""HTTP plumbing for both listeners: sockets, TLS, passwords, and limits on requests and responses."""
