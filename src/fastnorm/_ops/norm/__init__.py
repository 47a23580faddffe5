"""LayerNorm, RMSNorm, DeepNorm and their kin: one forward and one backward body, over rows or columns."""
