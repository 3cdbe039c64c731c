"""A GPT that trains and writes on a mesh. `shardwise demo` runs it."""
