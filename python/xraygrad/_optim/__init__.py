"""``minimize``, which fits arrays to an objective that is recorded on a tape."""
