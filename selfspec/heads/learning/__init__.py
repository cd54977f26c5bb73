"""Any kind of head learns with these: the recipe, the batches, the distillation loss and the optimiser."""
