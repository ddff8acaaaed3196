"""Readers for request traces, one module for each format."""
