"""The built-in backends. The core loads each by name, on first use."""
