"""From the table, the candidates and a rule to the batches of one epoch."""
