"""One call of a time loop: its route, masks and dtypes, autograd, and the plain loop."""
