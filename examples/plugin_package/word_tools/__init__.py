"""An example of a package that adds plugins to Continuo."""
