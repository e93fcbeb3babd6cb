"""Pure computation: each manager takes structs and returns structs."""
