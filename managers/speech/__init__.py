"""Where sentences and spoken turns begin and end."""
