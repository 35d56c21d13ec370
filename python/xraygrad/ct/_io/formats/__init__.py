"""Where each kind of file keeps a scan's frames, angles and pixel size."""
