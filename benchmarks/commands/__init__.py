"""The commands that make the tables in docs/."""
