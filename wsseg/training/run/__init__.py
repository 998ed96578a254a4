"""One launch of `wsseg-train`: its folder, provenance, resume and signals."""

# What a user's mistake raises. It ends a command with one message, and no traceback.
USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)
