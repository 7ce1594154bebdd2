"""Megatron's model chunks as a Hugging Face checkpoint, by the rules of Megatron-Bridge. Both are imported lazily."""
