"""What a server holds of a dataset of files, from which it makes the table of any snapshot."""
