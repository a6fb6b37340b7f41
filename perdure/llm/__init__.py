"""Chat models, embeddings and token counting."""
