"""Load generators behind `continuo bench`."""
