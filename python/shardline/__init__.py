"""Trains GPT-2 and Llama models, sharded over processes, on batches that you supply."""
