"""From files and downloads to sets of problems."""
