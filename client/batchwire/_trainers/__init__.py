"""Feeding the trainers of transformers and TRL. Only `batchwire.huggingface` imports this."""
