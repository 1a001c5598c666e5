"""Stage 1 for documents and stage 2 for prompts, with routing. Streams KV out."""
