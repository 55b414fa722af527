"""What happens to a request before and after its route. `stack` gives the order. It may not know any dialect."""
