"""Running a request: admission, the prefix lookup, and the loop over its chunks."""
