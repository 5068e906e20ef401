"""The connector and the LLM, in plain torch."""
