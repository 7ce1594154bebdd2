"""What runs inside SGLang: the loader that its own hook reaches in each worker."""
