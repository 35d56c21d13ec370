"""``minimize`` and ``check_gradient``, which evaluate an objective on a tape."""
