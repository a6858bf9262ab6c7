"""Follows a journal and delivers it to one backend."""
