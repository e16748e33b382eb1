"""The networks and tokenizers that methods are made of."""
