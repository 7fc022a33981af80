# Generated from _async by tools/make_sync.py. Do not edit.
"""The client itself. tools/make_sync.py derives the blocking one from the asyncio one."""
