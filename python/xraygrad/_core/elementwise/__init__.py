"""Operators that apply one formula to every element, and sum the results if asked."""
