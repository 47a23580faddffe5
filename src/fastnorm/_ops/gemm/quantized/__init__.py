"""Products with quantised weights: the formats, the integer tile, and the rounding of `x` that feeds it."""
