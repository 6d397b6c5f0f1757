"""Runs and Nsight Systems reports become summaries."""
