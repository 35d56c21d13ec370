"""The structure factors of a crystal."""
