"""The NumPy front end. Its names are exported by `dloss` itself."""
