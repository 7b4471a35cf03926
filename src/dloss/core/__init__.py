"""What every operator and front end shares: checks, primitives, and the two passes."""
