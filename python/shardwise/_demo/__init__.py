"""A GPT that trains and writes on a mesh. `python -m shardwise._demo` runs it."""
