"""One subpackage per paper. Each composes the rest of `kit` and returns DataFrames."""
