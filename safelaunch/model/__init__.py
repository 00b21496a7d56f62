"""The records that pass between the parts. Nothing here decides or acts."""
