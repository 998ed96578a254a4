"""Training on large images: finding where their tags belong, and cutting windows there."""
