"""One vector loop, generated from an expression over arrays of any types and layouts."""
