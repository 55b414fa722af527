"""What happens to a request before and after its route. It may not know any dialect."""
