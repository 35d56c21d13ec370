"""One reader for each file format, which finds a scan's frames, angles and pixel size."""
