"""`dloss doctor`: what each operator gives on this machine."""
