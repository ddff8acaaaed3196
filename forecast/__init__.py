"""Working out the hit ratio at other cache sizes, from request traces or from a cache's evictions."""
