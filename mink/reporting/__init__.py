"""What a run leaves behind and shows: its folder, its provenance and its tables. None of it is public."""
