"""The kernel factory that serves every elementwise formula."""
