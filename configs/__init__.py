"""Selection tables, one for each kind of device, and example settings."""
