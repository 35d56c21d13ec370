"""What every operator shares: its definition, the workspace, launches, validation and the tape."""
