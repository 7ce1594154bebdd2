"""What runs inside SGLang. Only its own processes import the modules here that import it."""
