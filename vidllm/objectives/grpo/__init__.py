"""Group relative policy optimisation, and its relatives DAPO, Dr. GRPO and GSPO."""
