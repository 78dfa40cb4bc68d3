"""How a loss splits over batches, and the weights that give one big batch's gradient."""
