"""Declare that the methods' files, as they are now, compute what the released ones do."""

from hidekit.methods.fingerprint import release

release()
