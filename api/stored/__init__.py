"""Stored responses: where they are kept, how turns refer to them, and those that run unwatched."""
