"""Running a method over a stream, and keeping the result."""
