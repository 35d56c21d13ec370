"""Reading scans, and writing volumes with their pictures and reports."""
