"""Reading and writing models and reflections."""
