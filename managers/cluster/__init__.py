"""The policy for workers, plugins and their requests. Events go in, and actions come out."""
