"""What the public functions do: attend(), and the functions that stand beside attention()."""
