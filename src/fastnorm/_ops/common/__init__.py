"""What several families share: rows, lines, copies, the epilogue and split sums."""
