"""The frozen vision transformer: finding its weights, loading them, and running it."""
