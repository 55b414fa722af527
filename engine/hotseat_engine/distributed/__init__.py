"""How the ranks of one model find each other and exchange tensors."""
