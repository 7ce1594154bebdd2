"""Run a conversion once on tensors with no values, and learn which elements of its inputs make each result."""
