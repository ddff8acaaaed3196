"""Readers for request traces, one module for each format. ``formats`` lists them, and finds the one for a file."""
