"""Every reader of outside bytes, by name.

A target is given an empty folder. It is a context manager of a function and its seeds. The function gives bytes to the
reader, checks what comes of them, and returns whether they were taken. Every seed is taken.
"""

from tests.fuzz import command_readers, discovery_readers, engine_readers, event_readers, sidecar_readers

TARGETS = {
    name: target
    for module in (sidecar_readers, event_readers, discovery_readers, command_readers, engine_readers)
    for name, target in module.TARGETS.items()
}
