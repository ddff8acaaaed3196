"""The commands and flags that carry out fixes, complete with this sidecar's names and addresses, to be pasted."""
