"""Pure computation: each manager takes structs and returns structs, with no socket, thread, clock or random number."""
