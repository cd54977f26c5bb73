"""What any kind of head learns with: the recipe, the teacher's samples, the losses and the optimiser."""
