"""Images, the data sets that hold them, and their division into tasks."""
