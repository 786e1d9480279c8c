"""One line for each of `transformers`, `lightning` and `accelerate`. Each module imports only its own library."""
