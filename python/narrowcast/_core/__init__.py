"""The compiled library, its operators, and the types that every other layer uses."""
