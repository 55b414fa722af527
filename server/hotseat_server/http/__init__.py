"""What happens to a request before and after its route, whichever API it is for. `stack` gives the order."""
