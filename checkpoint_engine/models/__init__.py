"""A trainer's module as the tensors of its checkpoint files. transformers and PEFT are optional."""
