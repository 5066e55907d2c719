"""Benchmarks of tercel beside a baseline. README.md has the commands."""
