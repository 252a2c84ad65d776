"""Feature labels: reading and writing them, searching them, and choosing features by concept."""
