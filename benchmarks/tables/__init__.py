"""A module for each kind of table that `benchmarks.commands.compare` writes."""
