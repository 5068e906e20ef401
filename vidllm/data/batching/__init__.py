"""Choose each step's samples, balance them across ranks and pack them into micro-batches."""
