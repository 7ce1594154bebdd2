"""The writer process, which does all of a save's I/O. It imports no torch."""
