"""Runs the cluster's policy against fake children, on a fake clock. A seed fixes everything that happens."""
